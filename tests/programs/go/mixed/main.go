// Go calls C, which works and then calls Go, which works.
package main

// void c_outer(void);
import "C"

var sink uint64

//go:noinline
func grow(depth int) int {
	if depth == 0 {
		return 0
	}
	return grow(depth-1) + 1
}

func overwriteFreedStacks() {
	done := make(chan int)
	go func() { done <- grow(2000) }()
	<-done
}

//export goInner
func goInner() {
	grow(2000) // The goroutine's stack moves while C is waiting.
	overwriteFreedStacks()
	for i := 0; i < 1_000_000; i++ {
		sink = sink*6364136223846793005 + 1
	}
}

//go:noinline
func goOuter() { C.c_outer() }

func main() {
	for i := 0; i < 150; i++ {
		done := make(chan bool)
		go func() { goOuter(); done <- true }()
		<-done
	}
}
