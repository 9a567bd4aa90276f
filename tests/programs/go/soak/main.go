// Builds trees on new goroutines, whose stacks grow and move, and prints the same checksum for each.
package main

import "fmt"

type node struct {
	left, right *node
	label       []byte
}

func grow(depth int, value uint32) *node {
	if depth < 0 {
		return nil
	}
	return &node{grow(depth-1, 2*value), grow(depth-1, 2*value+1), make([]byte, value%900)}
}

func (n *node) checksum() uint32 {
	if n == nil {
		return 1
	}
	return 31*n.left.checksum() + 17*n.right.checksum() + uint32(len(n.label))
}

func main() {
	sums := make(chan uint32)
	for {
		for i := 0; i < 2; i++ {
			go func() { sums <- grow(9, 1).checksum() }()
		}
		fmt.Printf("%d\n%d\n", <-sums, <-sums)
	}
}
