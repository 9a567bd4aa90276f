// Usage: tour split|clock|signals|growth|callers CPU-SECONDS
package main

import (
	"encoding/json"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"time"
)

var sink uint64

func cpu() float64 {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

// It has no frame, so frame pointers skip its caller.
//
//go:noinline
func work(rounds int) {
	x := sink
	for i := 0; i < rounds; i++ {
		x = x*6364136223846793005 + 1
	}
	sink = x
}

//go:noinline
func heavy() { work(3_000_000) }

func light() { work(1_000_000) }

//go:noinline
func clock() {
	for i := 0; i < 10_000; i++ {
		sink += uint64(time.Now().UnixNano())
	}
}

//go:noinline
func signals() {
	for i := 0; i < 100; i++ {
		syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.SIGUSR1)
	}
}

//go:noinline
func descend(depth int) int {
	var frame [64]int
	if frame[depth%64] = depth; depth > 0 {
		return descend(depth-1) + frame[1]
	}
	return 0
}

//go:noinline
func growth() {
	done := make(chan int)
	go func() { done <- descend(200) }()
	<-done
	var stacks [4096]byte
	runtime.Stack(stacks[:], false)
}

//go:noinline
func printCallers() {
	pcs := make([]uintptr, 32)
	var all []runtime.Frame
	frames := runtime.CallersFrames(pcs[:runtime.Callers(2, pcs)])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		all = append(all, frame)
	}
	json.NewEncoder(os.Stdout).Encode(all)
}

type shelf struct{ visit func() }

func (s *shelf) inner() { s.visit() }

func (s *shelf) outer() { s.inner() }

//go:noinline
func generic[T any](s *shelf, _ T) { s.outer() }

func main() {
	seconds, _ := strconv.ParseFloat(os.Args[2], 64)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGUSR1)
	if os.Args[1] == "callers" {
		generic(&shelf{printCallers}, 1)
	}
	for cpu() < seconds {
		switch os.Args[1] {
		case "split":
			heavy()
			light()
		case "clock":
			clock()
		case "signals":
			signals()
		case "growth":
			growth()
		}
	}
}
