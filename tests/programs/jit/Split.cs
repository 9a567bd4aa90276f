using System.Diagnostics;
using System.Runtime.CompilerServices;

// Spends 75% of its CPU time under Heavy and 25% under Light.
class Split {
    static long sink;

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void Work(int rounds) {
        long x = sink;
        for (int i = 0; i < rounds; i++) x = x * 6364136223846793005L + 1;
        sink = x;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void Heavy() { Work(3000000); }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void Light() { Work(1000000); }

    static void Main(string[] arguments) {
        var self = Process.GetCurrentProcess();
        while (self.TotalProcessorTime.TotalSeconds < int.Parse(arguments[0])) {
            Heavy();
            Light();
        }
    }
}
