# Threads that compete for the GVL, beside threads that wait for other things.
# Prints how long the competing ones were neither running nor queued for a CPU.

def clock(id) = Process.clock_gettime(id, :nanosecond)

def running_or_queued
  clock(Process::CLOCK_THREAD_CPUTIME_ID) + File.read("/proc/thread-self/schedstat").split[1].to_i
end

def compete
  start = clock(Process::CLOCK_MONOTONIC)
  used = running_or_queued
  finish = clock(Process::CLOCK_THREAD_CPUTIME_ID) + 400_000_000
  3000.times { nil } while clock(Process::CLOCK_THREAD_CPUTIME_ID) < finish
  used = running_or_queued - used
  clock(Process::CLOCK_MONOTONIC) - start - used
end

def want_lock(lock) = lock.lock
def nap = sleep(1000)

lock = Mutex.new.lock
sleepers = [Thread.new { want_lock(lock) }, Thread.new { nap }]
Thread.pass until sleepers.all?(&:stop?)
$stdout.puts
$stdout.flush
$stdin.gets
puts Array.new(3) { Thread.new { compete } }.sum(&:value)
$stdout.flush
exit! 0 # Or the sleepers would wake, and want the GVL.
