// Allocates in one function and computes in another, then prints the runtime's own figures.
// Arguments: rounds, megabytes to keep, and "stall" for a goroutine that is slow to stop.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
)

type node struct {
	next *node
	pad  [7]int
}

var (
	chain  *node
	kept   [][]byte
	result int
)

//go:noinline
func allocate() {
	chain = nil
	for i := 0; i < 20000; i++ {
		chain = &node{next: chain}
	}
}

//go:noinline
func compute(steps int) int {
	sum := 1
	for i := 0; i < steps; i++ {
		sum = sum*31 + i
	}
	return sum
}

// Under GODEBUG=asyncpreemptoff=1 it can be stopped only between two calls.
func stall() {
	for {
		compute(10000000)
		runtime.Gosched()
	}
}

func main() {
	rounds, _ := strconv.Atoi(os.Args[1])
	megabytes, _ := strconv.Atoi(os.Args[2])
	if len(os.Args) > 3 {
		go stall()
	}
	for i := 0; i < megabytes; i += 100 {
		kept = append(kept, make([]byte, 100<<20))
	}
	var stats runtime.MemStats
	for i := 0; i < rounds; i++ {
		allocate()
		result += compute(200000)
		if i%50 == 0 {
			runtime.ReadMemStats(&stats) // stops the world, but is no collection
		}
	}
	runtime.GC()
	debug.SetGCPercent(-1)
	runtime.ReadMemStats(&stats)
	pauses, _ := json.Marshal(stats.PauseNs)
	fmt.Printf(`{"collections": [%d], "bytes": %d, "heap": %d, "pauses": %s}`+"\n",
		stats.NumGC, stats.TotalAlloc, stats.HeapSys-stats.HeapReleased, pauses)
}
