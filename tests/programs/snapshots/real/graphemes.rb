# Counts the characters of names that arrive in UTF-16.
def handle(number)
  name = "customer #{number}".encode(Encoding::UTF_16LE)
  name.grapheme_clusters.size # leaks
end

$stdout.sync = true
handle(0)
puts "ready"
1.step do |number|
  handle(number)
  sleep 0.05
end
