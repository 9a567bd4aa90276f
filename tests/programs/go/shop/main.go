// A busy service with churn and a full cache. Its argument says what it leaks, if anything.
package main

import (
	"fmt"
	"os"
	"time"
)

const (
	perSecond = 100000
	oneIn     = 200
	cached    = 20000
	// A map's tables grow for a while after it is full, as deleted keys leave their marks.
	warmUp = 250 * cached
)

type Order struct {
	id    int
	next  *Order
	items [60]int
}

type Server struct {
	leak    string
	pending []*Order
	latest  *Order
	cache   map[int]*Order
}

var never = make(chan int)

//go:noinline
func (s *Server) handle(id int) {
	order := &Order{id: id} // line: order
	delete(s.cache, id-cached)
	s.cache[id] = order
	if id%oneIn != 0 || id < warmUp {
		return
	}
	switch s.leak {
	case "slice":
		s.pending = append(s.pending, order)
	case "list":
		order.next, s.latest = s.latest, order
	case "goroutines":
		go func() { <-never }() // line: go
	case "timers":
		time.AfterFunc(time.Hour, func() { never <- order.id })
	default:
		go time.Sleep(10 * time.Millisecond)
	}
}

func (s *Server) serve(requests chan int) {
	for id := range requests {
		s.handle(id)
	}
}

func main() {
	server := &Server{leak: os.Args[1], cache: map[int]*Order{}}
	requests := make(chan int, 4096)
	go server.serve(requests)
	id := 0
	for ; id < warmUp; id++ {
		requests <- id
	}
	fmt.Println(perSecond / oneIn)
	for first, began := id, time.Now(); ; time.Sleep(10 * time.Millisecond) {
		for due := first + int(time.Since(began).Seconds()*perSecond); id < due; id++ {
			requests <- id
		}
	}
}
