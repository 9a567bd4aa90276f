# A busy service with churn and a full cache. With the argument `leak` it keeps one order in 300.
# For each line of input it prints the time and the bytes that it has leaked.
require "objspace"

module Shop
  class Order
    attr_reader :note

    def initialize(number)
      @number = number
      @note = "x" * 2000
    end

    def bytes = ObjectSpace.memsize_of(self) + ObjectSpace.memsize_of(@note)
  end

  CACHE = {}

  class Server
    attr_reader :pending

    def initialize(leaks)
      @leaks = leaks
      @pending = []
      @recent = Array.new(500) { Order.new(_1) }
    end

    def handle(number)
      order = Order.new(number)
      CACHE[number] = order
      CACHE.shift if CACHE.size > 2000
      @recent = @recent.drop(1) + [Order.new(number)] if (number % 50).zero?
      keep(@pending, order) if @leaks && (number % 300).zero?
      order.note.upcase.size
    end

    def keep(list, order) = list << order
  end
end

def clock = Process.clock_gettime(Process::CLOCK_MONOTONIC)

def serve(server)
  began = clock
  (1..).each do |number|
    server.handle(number)
    sleep([began + number / 15_000.0 - clock, 0].max) if (number % 150).zero?
  end
end

server = Shop::Server.new(ARGV[0] == "leak")
5000.times { server.handle(-_1 - 1) }
Thread.new { serve(server) }
$stdout.sync = true
puts "ready"
$stdin.each_line { puts "#{clock} #{server.pending.sum(&:bytes)}" }
