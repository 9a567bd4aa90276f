// Polls for each request's answer with a ticker that it does not stop.
package main

import (
	"fmt"
	"time"
)

var reply []byte

//go:noinline
func handle(answers chan int) {
	poll := time.NewTicker(time.Hour) // leaks
	select {
	case <-answers:
	case <-poll.C:
	}
	reply = make([]byte, 2048)
}

func main() {
	answers := make(chan int, 1)
	fmt.Println("ready")
	for {
		for i := 0; i < 20; i++ {
			answers <- i
			handle(answers)
		}
		time.Sleep(20 * time.Millisecond)
	}
}
