// Allocates in one method and computes in another, then prints the runtime's own figures.
// Arguments: rounds, and megabytes to keep.
#pragma warning disable 414, 649
using System;
using System.Collections.Generic;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;

class Node { public Node next; public long a, b, c, d, e; }

class Churn {
    static Node chain, survivors;
    static byte[] block;
    static List<byte[]> kept = new List<byte[]>();

    [DllImport("__Internal")]
    static extern long mono_gc_get_heap_size();

    [DllImport("libc")]
    static extern void exit(int status);

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void Allocate() {
        chain = null;
        for (int i = 0; i < 12000; i++) chain = new Node { next = chain };
        for (int i = 0; i < 4000; i++) survivors = new Node { next = survivors };
        block = new byte[256000];
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static long Compute() {
        long sum = 1;
        for (int i = 0; i < 200000; i++) sum = sum * 31 + i;
        return sum;
    }

    static void Main(string[] arguments) {
        for (int i = 0; i < int.Parse(arguments[1]); i += 100) kept.Add(new byte[100 << 20]);
        for (int i = 0; i < int.Parse(arguments[0]); i++) {
            Allocate();
            Compute();
            if (i % 50 == 0) survivors = null;
        }
        GC.Collect();
        Console.WriteLine("{{\"collections\": [{0}, {1}], \"bytes\": {2}, \"heap\": {3}}}",
            GC.CollectionCount(0), GC.CollectionCount(1), GC.GetAllocatedBytesForCurrentThread(),
            mono_gc_get_heap_size());
        exit(0); // An orderly shutdown would collect again.
    }
}
