# Keeps objects of a different class under each kind of holder, prints ObjectSpace's figures and
# waits for the end of its input.
require "json"
require "set"

COUNT = 3000
KEPT = %w[
  Constant Global ClassIvar ClassVariable Ivar WideIvar ComplexIvar GenericIvar Member Element Key
  TopLocal MainIvar Captured MethodCaptured FrameLocal FiberLocal Shifted Queued Extended InSet
].freeze

module Shop
  class Order
    def initialize(number)
      @number = number
      @note = "secret #{number} " * 20
    end
  end

  %w[Popped Deleted Weak Dropped].union(KEPT).each { |name| const_set(name, Class.new(Order)) }

  def self.many(kind) = Array.new(COUNT) { |number| kind.new(number) }

  PENDING = many(Constant)
  @recent = many(ClassIvar)
  @@all = many(ClassVariable)

  class Server
    def initialize
      @port = 80
      @pending = Shop.many(Ivar)
    end
  end

  class Wide
    def initialize
      200.times { |number| instance_variable_set("@field#{number}", number) }
      @last = Shop.many(WideIvar)
    end
  end

  class Shapeless; end
  class Tagged < String; end
  Pair = Struct.new(:left, :right)

  SERVER = Server.new
  WIDE = Wide.new
  SHAPELESS = Array.new(20) { |n| Shapeless.new.tap { _1.instance_variable_set("@v#{n}", n) } }.last
  SHAPELESS.instance_variable_set(:@items, many(ComplexIvar))
  TAGGED = Tagged.new.tap { _1.instance_variable_set(:@tags, many(GenericIvar)) }
  PAIR = Pair.new(1, many(Member))
  BY_CUSTOMER = { "secret customer" => many(Element) }
  BY_ORDER = many(Key).to_h { [_1, true] }
  SEEN = Set.new(many(InSet))
  SHIFTED = (many(Dropped) + many(Shifted)).tap { |list| COUNT.times { list.shift } }
  JOBS = Queue.new.tap { |queue| many(Queued).each { queue << _1 } }
  EXTENDED = many(Extended).each { _1.extend(Comparable) }
  POPPED = many(Popped)
  DELETED = many(Deleted).each_with_index.to_h { |order, number| [number, order] }
  WEAK = ObjectSpace::WeakMap.new

  def self.counter
    calls = many(Captured)
    -> { [1].each { calls << 1 } }
  end
  COUNTER = counter

  class Server
    log = Shop.many(MethodCaptured)
    define_method(:log) { log }
  end

  def self.serve(ready)
    backlog = many(FrameLocal)
    Thread.current[:secret] = many(FiberLocal)
    pause(backlog, PENDING, ready)
  end

  def self.pause(_list, _other, ready)
    ready << true
    sleep
  end
end

$cache = Shop.many(Shop::Global).to_h { [_1.object_id, _1] }
@history = Shop.many(Shop::MainIvar)
orders = Shop.many(Shop::TopLocal)
ready = Queue.new
Thread.new { Shop.serve(ready) }
ready.pop

GC.start
GC.disable

# These become garbage, which only stale words and weak tables point to.
COUNT.times do |number|
  Shop::POPPED.pop if number > COUNT / 2
  Shop::DELETED.delete(number) if number > COUNT / 2
  Shop::WEAK[number] = Shop::Weak.new(number).tap(&:object_id)
end

counts = Hash.new(0)
ObjectSpace.each_object(Kernel) { |each| counts[each.class] += 1 }
puts JSON.generate(
  version: RUBY_VERSION, count: orders.size, classes: counts.transform_keys(&:name).except(nil),
  objects: ObjectSpace.count_objects.then { _1[:TOTAL] - _1[:FREE] }
)
$stdout.flush
$stdin.read
