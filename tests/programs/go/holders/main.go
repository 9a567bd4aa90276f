// Fills holders of every kind, prints the runtime's own figures, and waits for its input to end.
package main

import (
	"container/list"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"unsafe"
)

type Order struct {
	id    int
	note  string
	next  *Order
	lines [9]int
}

type Invoice struct {
	order *Order
	total [15]int
}

type Server struct {
	name    string
	pending []*Order
	cache   map[int]*Order
	events  chan *Invoice
}

type Session struct {
	id      int
	history []*Order
	byName  map[string]*Order
	spare   [3]*int
}

var (
	server  = &Server{name: "static"}
	other   *Server
	chain   *Order
	recent  list.List
	counter func() int
	hidden  = make([]struct {
		address uintptr
		pointer *int
	}, 1)
	never          = make(chan int)
	byID           = map[int]*Order{}
	untilCollected []byte
)

//go:noinline
func newOrder(id int) *Order {
	return &Order{id: id} // line: order
}

//go:noinline
func orders(count int) []*Order {
	all := make([]*Order, count)
	for id := range all {
		all[id] = newOrder(id)
	}
	return all
}

//go:noinline
func fill(s *Server, count int) {
	s.pending, s.cache = orders(count), map[int]*Order{}
	for id := 0; id < 2*count; id++ {
		s.cache[id] = newOrder(id)
	}
	s.events = make(chan *Invoice, count)
	for len(s.events) < count {
		s.events <- &Invoice{}
	}
}

//go:noinline
func capture(kept []*Order) func() int {
	return func() int { return len(kept) }
}

// The block's address stays behind in an integer, and in a dead slot of this goroutine's frame.
func hide(done chan bool) {
	block := make([]byte, 4<<20)
	for at := range block {
		block[at] = 1
	}
	untilCollected = block
	runtime.Gosched()
	hidden[0].address = uintptr(unsafe.Pointer(&block[0]))
	done <- true
	<-never
}

func wait(order *Order, started chan bool) {
	started <- true
	<-never
	runtime.KeepAlive(order)
}

//go:noinline
func start(count int) {
	started := make(chan bool)
	for id := 0; id < count; id++ {
		go wait(newOrder(id), started) // line: go
		<-started
	}
}

var escaped *Session

//go:noinline
func (s *Session) fill() {
	escaped, escaped = s, nil
	s.history, s.byName = orders(7000), map[string]*Order{}
	for id := 0; id < 8000; id++ {
		s.byName[fmt.Sprint("order number ", id)] = newOrder(id)
	}
}

func main() {
	// With one processor, the other goroutines are parked by the time that a collection has ended.
	runtime.GOMAXPROCS(1)
	done := make(chan bool)
	go hide(done)
	<-done
	fill(server, 10000)
	other = new(Server)
	fill(other, 3000)
	for id := 0; id < 30000; id++ {
		order := newOrder(id)
		order.next, chain = chain, order
		if id%100 == 0 {
			byID[id] = order
		}
	}
	for id := 0; id < 4000; id++ {
		recent.PushBack(newOrder(id))
	}
	counter = capture(orders(5000))
	session := &Session{}
	session.fill()
	backlog := orders(9000)
	start(2000)
	runtime.GC()
	debug.SetGCPercent(-1)
	untilCollected = nil
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	fmt.Println(stats.HeapAlloc, stats.HeapObjects)
	os.Stdin.Read(make([]byte, 1))
	fmt.Println(session.id, len(session.history), backlog[len(backlog)-1].id, counter())
}
