// Allocates in one method and computes in another, then prints the JVM's own figures.
// Arguments: rounds, and "wait" to begin only after a line of input.
import java.lang.management.ManagementFactory;
import java.util.ArrayList;

public class Churn {
    static class Node { Node next; long a, b, c, d, e, f; }

    static Node chain, survivors;
    static long[] block;
    static long result;

    static void allocate() {
        chain = null;
        for (int i = 0; i < 12000; i++) { Node n = new Node(); n.next = chain; chain = n; }
        for (int i = 0; i < 3000; i++) { Node n = new Node(); n.next = survivors; survivors = n; }
        for (int i = 0; i < 400; i++) block = new long[98];
    }

    static void compute() {
        for (int i = 0; i < 200000; i++) result = result * 31 + i;
    }

    public static void main(String[] arguments) throws Exception {
        var threads = (com.sun.management.ThreadMXBean) ManagementFactory.getThreadMXBean();
        var collectors = ManagementFactory.getGarbageCollectorMXBeans();
        if (arguments.length > 1) {
            System.out.println("ready");
            System.in.read();
        }
        long before = threads.getCurrentThreadAllocatedBytes();
        for (int i = 0; i < Integer.parseInt(arguments[0]); i++) {
            allocate();
            compute();
            if (i % 50 == 0) survivors = null;
        }
        System.gc();
        long heap = Runtime.getRuntime().totalMemory();
        var counts = new ArrayList<Long>();
        for (var collector : collectors) counts.add(collector.getCollectionCount());
        System.out.printf("{\"collections\": %s, \"bytes\": %d, \"heap\": %d}%n",
            counts, threads.getCurrentThreadAllocatedBytes() - before, heap);
    }
}
