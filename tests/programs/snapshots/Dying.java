package shop;

import java.lang.ref.Cleaner;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.WeakHashMap;

/** Makes objects that the JDK holds until the first collection, and 1000 that would survive it. */
public class Dying {
    static final class Payload implements Runnable {
        final byte[] data = new byte[1000];

        public void run() {}
    }

    static final class Finalized {
        final Payload payload = new Payload();

        @SuppressWarnings("deprecation")
        protected void finalize() {
            payload.run();
        }
    }

    static final Cleaner CLEANER = Cleaner.create();
    static final Map<Object, Payload> NOTES = new WeakHashMap<>();
    static final List<Object> KEYS = new ArrayList<>();

    public static void main(String[] arguments) throws Exception {
        for (int i = 0; i < 5000; i++) {
            Object key = new Object();
            if (i % 5 == 0) KEYS.add(key);
            NOTES.put(key, new Payload());
            CLEANER.register(new Object(), new Payload());
            new Finalized();
        }
        System.out.println("ready");
        System.in.read();
    }
}
