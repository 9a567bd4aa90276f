# One method allocates and one computes. Prints the collector's own counters as JSON,
# and the pauses that gc_pauses.c has timed. Arguments: rounds, that extension, and how many of the
# last rounds to time: in 3.1 a hook sends every allocation down the slow path.
Point = Struct.new(:x, :y)
KEPT = Array.new(100_000)
TEXT = "a".freeze

def allocate(round, collect)
  i = 0
  while i < 50_000
    KEPT[(round * 7919 + i) % KEPT.size] = Point.new(i, round)
    /a/.match(TEXT) if i % 100 == 0 # In 3.1 each match takes the allocator's slow path.
    i += 1
  end
  [false, true, true, true].each { |full_mark| GC.start(full_mark:) } if collect
end

def compute(x)
  i = 0
  while i < 200_000
    x = (x * 31 + 7) & 0xffffff
    i += 1
  end
  x
end

Integer(ARGV[0]).downto(1) do |round|
  require ARGV[1] if round == Integer(ARGV[2])
  allocate(round, round == 1)
  compute(round)
end
stat = GC.stat
page = GC::INTERNAL_CONSTANTS[:HEAP_PAGE_SIZE]
puts <<~JSON.tr("\n", " ")
  {"counts": [#{stat[:minor_gc_count]}, #{stat[:major_gc_count]}],
   "objects": #{stat[:total_allocated_objects]}, "pauses": #{GC.pauses},
   "heap": #{stat[:heap_allocated_pages] * page}}
JSON
$stdout.flush
exit!(0)
