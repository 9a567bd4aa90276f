# Collections within fibers, and finalizers that raise.
$VERBOSE = nil
finalized = 0
finalizer = proc { finalized += 1; raise "from a finalizer" }
fibers = Array.new(20) do |number|
  Fiber.new do
    loop { Fiber.yield Array.new(500) { |i| "#{number} #{i}" }.sum(&:size) }
  end
end
200.times { ObjectSpace.define_finalizer(Object.new, finalizer) }
sum = 20.times.sum { fibers.sum(&:resume) }
GC.start
puts %({"counts": [#{GC.stat(:minor_gc_count)}, #{GC.stat(:major_gc_count)}], ) +
     %("result": [#{sum}, #{finalized > 190}]})
$stdout.flush
exit!(0)
