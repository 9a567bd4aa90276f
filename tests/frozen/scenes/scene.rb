require 'json'

def tell(locations)
  # Methods that are written in C have their caller's place, and are native frames to the walker.
  calls = locations.each_cons(2).reject { |one, outer| one.lineno == outer.lineno }
  calls = [*calls.map(&:first), locations.last].flat_map do |at|
    call = [at.label.sub(/[\w:]+[#.]/, ''), File.basename(at.path), at.lineno]
    call[0] == 'block in items' ? [call, ['rb_yield']] : [call]
  end
  $stdout.syswrite JSON.generate(tid: Thread.current.native_thread_id, calls: calls) + "\n"
  [$stdin]
end

def wait
  IO.select(tell(caller_locations(0)))
end

class Cart
  def größe
    wait
  end
end

def items
  { key: 1 }.each_key do
    Cart.new.größe
  end
end

def recurse(depth)
  return items if depth.zero?
  return recurse(depth - 1) if depth.even?

  recurse(depth - 1)
end

$stdout.syswrite JSON.generate(threads: 2, runtime: "Ruby #{RUBY_VERSION}") + "\n"
Object.define_method(:made) do
  wait
end
Thread.new do
  made
end
recurse(5)
