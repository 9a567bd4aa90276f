// Go calls C, which works and then calls Go, which works.
package main

// void c_outer(void);
import "C"

var sink uint64

//export goInner
func goInner() {
	for i := 0; i < 1_000_000; i++ {
		sink = sink*6364136223846793005 + 1
	}
}

//go:noinline
func goOuter() { C.c_outer() }

func main() {
	for i := 0; i < 150; i++ {
		goOuter()
	}
}
