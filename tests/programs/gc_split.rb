# One method allocates and one computes. Prints the collector's own counters as JSON.
Point = Struct.new(:x, :y)
KEPT = Array.new(100_000)

def allocate(round)
  i = 0
  while i < 50_000
    KEPT[(round * 7919 + i) % KEPT.size] = Point.new(i, round)
    i += 1
  end
end

def compute(x)
  i = 0
  while i < 200_000
    x = (x * 31 + 7) & 0xffffff
    i += 1
  end
  x
end

Integer(ARGV[0]).times do |round|
  allocate(round)
  compute(round)
end
stat = GC.stat
page = GC::INTERNAL_CONSTANTS[:HEAP_PAGE_SIZE]
puts <<~JSON.tr("\n", " ")
  {"counts": [#{stat[:minor_gc_count]}, #{stat[:major_gc_count]}],
   "objects": #{stat[:total_allocated_objects]}, "cpu_ns": #{GC.total_time},
   "heap": #{stat[:heap_allocated_pages] * page}}
JSON
$stdout.flush
exit!(0)
