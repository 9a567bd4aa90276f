# Keeps one object in EVERY, beside churn and a full cache of the same type.
# It takes the same arguments as lines.py.

KIND, CONTAINER, EVERY = ARGV[0], ARGV[1], Integer(ARGV[2])

class Order
  def initialize(number)
    @number, @items = number, [0] * 40
  end
end

MADE = {
  "Order" => "Order.new(number)",
  "Hash" => "{ a: number, b: 2 }",
  "Array" => "[number, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17]",
  "String" => "'x' * 400",
  "literal" => "'#{'x' * 200}'",
}.fetch(KIND)

# Each method stands for a line of its own.
%w[churn cache accept].each do |name|
  eval("def #{name}(number)\n  number += 1\n  made = #{MADE}\n  made\nend", binding, "made.rb")
end
if ARGV.include?("same")
  alias churn accept
  alias cache accept
end

RECENT = Array.new(3000) { |number| cache(number) }
PENDING = CONTAINER == "Array" ? [] : {}

def keep(number, made)
  CONTAINER == "Array" ? PENDING.push(made) : PENDING.store(number, made)
end

def handle(number)
  churn(number)
  RECENT[number % RECENT.size] = cache(number)
  if CONTAINER == "passing"
    # The objects of another line go through the same container.
    PENDING[-number] = churn(number)
    PENDING.delete(20 - number)
  end
  return unless number % EVERY == 0

  before = now
  made = accept(number)
  TIMES.push(before, now) if STEPS
  keep(number, made)
end

def now = Process.clock_gettime(Process::CLOCK_MONOTONIC, :nanosecond)

TIMES, STEPS = [], ARGV.include?("steps")
$stdout.sync = true
if STEPS
  number, count = 0, 3000 * EVERY
  while count
    TIMES.clear
    Integer(count).times { handle(number += 1) }
    puts TIMES.last(200).join(" ")
    count = $stdin.gets
  end
else
  puts "ready"
  (1..).each do |number|
    handle(number)
    sleep 0.001 if number % 97 == 0
  end
end
