//go:build profile

package main

import "runtime"

// The linker turns the runtime's profile off unless the program can read it.
func init() {
	runtime.MemProfileRate = 4096
	runtime.MemProfile(nil, false)
}
