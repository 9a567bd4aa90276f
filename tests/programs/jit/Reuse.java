import java.io.ByteArrayOutputStream;
import java.io.InputStream;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/**
 * Loads, compiles and drops one class after another, so that the JVM reuses their addresses. The
 * thread "even" runs only classes named Even0000 and so on, and "odd" only Odd_0001 and so on.
 */
public class Reuse {
    static class Loader extends ClassLoader {
        Runnable copyOf(byte[] template, String name) throws Exception {
            byte[] code =
                    new String(template, "ISO-8859-1")
                            .replace("Template", name)
                            .getBytes("ISO-8859-1");
            Class<?> copy = defineClass(name, code, 0, code.length);
            java.lang.reflect.Constructor<?> constructor = copy.getDeclaredConstructor();
            constructor.setAccessible(true);
            return (Runnable) constructor.newInstance();
        }
    }

    static ExecutorService thread(String name) {
        return Executors.newSingleThreadExecutor(work -> new Thread(work, name));
    }

    static void runForAWhile(Runnable work) {
        ThreadMXBean threads = ManagementFactory.getThreadMXBean();
        work.run();
        long end = threads.getCurrentThreadCpuTime() + 3_000_000;
        while (threads.getCurrentThreadCpuTime() < end) work.run();
    }

    public static void main(String[] arguments) throws Exception {
        ByteArrayOutputStream template = new ByteArrayOutputStream();
        try (InputStream file = Reuse.class.getResourceAsStream("Template.class")) {
            for (int next; (next = file.read()) >= 0; ) template.write(next);
        }
        ExecutorService[] threads = {thread("even"), thread("odd")};
        int count = Integer.parseInt(arguments[0]);
        for (int i = 0; i < count; i++) {
            String name = String.format(i % 2 == 0 ? "Even%04d" : "Odd_%04d", i);
            Runnable work = new Loader().copyOf(template.toByteArray(), name);
            threads[i % 2].submit(() -> runForAWhile(work)).get();
            if (i % 5 == 0) System.gc();
        }
        for (ExecutorService thread : threads) thread.shutdown();
        System.out.println("ran " + count + " classes");
    }
}

class Template implements Runnable {
    static long sink;

    static void spin() {
        long x = sink;
        for (int i = 0; i < 100_000; i++) x = x * 6364136223846793005L + (x >> 7) + 1;
        sink = x;
    }

    public void run() {
        spin();
        sink++;
    }
}
