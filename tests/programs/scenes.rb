# Spends CPU in each way that a Ruby stack can be put together. Prints what it measured.

def cpu_time = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)

def spin(seconds)
  finish = cpu_time + seconds
  while cpu_time < finish
    i = 0; i += 1 while i < 3000 # line: spin
  end
end

def major(seconds)
  spin(3 * seconds) # line: major
end

def minor(seconds) = spin(seconds)

def split(seconds)
  spent = [0.0, 0.0]
  while spent.sum < seconds
    piece, start = rand(0.001..0.003), cpu_time
    major(piece) # line: split
    middle = cpu_time
    minor(piece)
    spent = [spent[0] + middle - start, spent[1] + cpu_time - middle]
  end
  spent[0] / spent.sum
end

def in_first_thread = spin(0.06)
def in_second_thread = spin(0.06)
def in_fiber = spin(0.05)
def in_block = [1, 2].sort_by { spin(0.03) }
def in_child = spin(0.1)
def compared = spin(0.001)
def 計算 = spin(0.03)
def recurse(depth) = depth.zero? ? spin(0.03) : recurse(depth - 1)

# Array#sort is the C library's qsort_r.
def through_c = (1..20).to_a.reverse.sort { |a, b| compared; a <=> b }

def in_the_kernel
  File.open("/dev/zero") do |zeros|
    buffer, finish = +"", cpu_time + 0.05
    zeros.sysread(1 << 20, buffer) while cpu_time < finish
  end
end

# made_N, in line N % 5 + 2 of <file N>, calls witness_(N % 5).
def churn
  5.times { |number| eval("def witness_#{number} = spin(0.0005)") }
  (1000...1400).each do |number|
    source = "def made_#{number}\n#{"\n" * (number % 5)}witness_#{number % 5}\nend"
    eval(source, binding, "<file #{number}>")
    send("made_#{number}")
    Object.send(:remove_method, "made_#{number}")
    GC.start if (number % 10).zero?
  end
end

# Line N calls at_line_N, far enough in for every part of the index of lines to be used.
def long_method
  lines = (2..600).map { |line| (line % 37).zero? ? "at_line_#{line}" : "x = [#{line}].size" }
  lines.grep(/at_/).each { |name| eval("def #{name} = spin(0.004)") }
  eval("def long_body\n#{lines.join("\n")}\nend", binding, "<long>")
  long_body
end

def main(seconds)
  share = split(seconds) # line: main
  churn
  [Thread.new { in_first_thread }, Thread.new { in_second_thread }].each(&:join)
  Fiber.new { in_fiber }.resume
  in_block
  through_c
  in_the_kernel
  recurse(150)
  計算
  long_method
  Process.wait(fork { in_child; exit!(0) })
  puts %({"major": #{share}})
end

main(ARGV[0].to_f)
