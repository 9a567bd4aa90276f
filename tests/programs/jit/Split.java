import java.lang.management.ManagementFactory;

/** Spends 75% of its CPU time under heavy and 25% under light. */
public class Split {
    static long sink;

    static void work(int rounds) {
        long x = sink;
        for (int i = 0; i < rounds; i++) x = x * 6364136223846793005L + (x >> 7) + 1;
        sink = x;
    }

    static void heavy() { work(30000); }

    static void light() { work(10000); }

    public static void main(String[] arguments) {
        var threads = ManagementFactory.getThreadMXBean();
        while (threads.getCurrentThreadCpuTime() < Double.parseDouble(arguments[0]) * 1e9) {
            for (int i = 0; i < 100; i++) {
                heavy();
                light();
            }
        }
    }
}
