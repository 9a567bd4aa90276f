// Spends its time in calls that the compiler optimizes only if a profile shows them to be hot.
package main

type stepper interface{ step(uint64) uint64 }

type hot struct{}
type cold struct{}

//go:noinline
func rare(x uint64) uint64 { return x + 1 }

// Two calls make a function too costly for the usual inlining.
func (hot) step(x uint64) uint64 {
	for i := 0; i < 200; i++ {
		if x = x*6364136223846793005 + 1; x == 0 {
			x = rare(rare(x))
		}
	}
	return x
}

func (cold) step(x uint64) uint64 { return x + 2 }

func scramble[T ~uint64](x T) T {
	for i := 0; i < 200; i++ {
		if x = x*2862933555777941757 + 3; x == 0 {
			x = T(rare(rare(uint64(x))))
		}
	}
	return x
}

func stir(x uint64) uint64 {
	for i := 0; i < 200; i++ {
		if x = x*3935559000370003845 + 5; x == 0 {
			x = rare(rare(x))
		}
	}
	return x
}

// This one is always inlined, so its call of stir has the start line of an inlined function.
func forward(x uint64) uint64 {
	return stir(x) // inlined caller
}

//go:noinline
func work(s stepper, rounds int) (x uint64) {
	for i := 0; i < rounds; i++ {
		x = s.step(x)   // interface call
		x = scramble(x) // generic call
		x = forward(x)
	}
	return x
}

func main() {
	println(work(cold{}, 1), work(hot{}, 500_000))
}
