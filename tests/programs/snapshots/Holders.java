package shop;

import java.lang.ref.SoftReference;
import java.lang.ref.WeakReference;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** Holds objects in many ways, some old and some young. Each byte of input asks for a collection. */
public class Holders {
    static final class Order {
        final byte[] lines = new byte[100];
        long number;
    }

    static class Registry {
        final Map<Integer, Order> sessions = new ConcurrentHashMap<>();
    }

    static final class Server extends Registry {
        final Map<String, List<Order>> byCountry = new HashMap<>();
    }

    static final class Batch {
        final List<Order> orders = orders(new ArrayList<>(), 1500);
    }

    static final class Forgotten {
        final byte[] data = new byte[100_000];
    }

    static final List<Order> PENDING = Collections.synchronizedList(new ArrayList<>());
    static final List<Order> QUEUE = new LinkedList<>();
    static final ThreadLocal<List<Order>> CURRENT = new ThreadLocal<>();
    static final Server SERVER = new Server();
    static final Object[] TABLE = new Object[700_000];
    static final byte[] IMAGE = new byte[5 << 20];
    static final List<ByteBuffer> BUFFERS = new ArrayList<>();
    static SoftReference<List<Order>> soft;
    static WeakReference<Forgotten> weak;
    static Object sink;

    static List<Order> orders(List<Order> list, int count) {
        for (int i = 0; i < count; i++) list.add(new Order());
        return list;
    }

    static void fill() {
        orders(PENDING, 30_000);
        orders(QUEUE, 2000);
        for (int i = 0; i < 20; i++) BUFFERS.add(ByteBuffer.allocateDirect(50_000));
        for (int i = 0; i < 4000; i++) SERVER.sessions.put(1000 + SERVER.sessions.size(), new Order());
        orders(SERVER.byCountry.computeIfAbsent("se", country -> new ArrayList<>()), 2500);
    }

    static void forget() throws InterruptedException {
        Thread thread = new Thread(() -> weak = new WeakReference<>(new Forgotten()));
        thread.start();
        thread.join();
    }

    static void collectYoung() {
        WeakReference<Object> witness = new WeakReference<>(new Object());
        while (!witness.refersTo(null)) sink = new byte[4000];
    }

    public static void main(String[] arguments) throws Exception {
        fill();
        System.gc();
        // The arrays and tables that hold the old objects are now replaced by young ones.
        fill();
        for (int i = 0; i < 1000; i++) TABLE[i * 700] = new Order();
        CURRENT.set(orders(new ArrayList<>(), 3000));
        soft = new SoftReference<>(orders(new ArrayList<>(), 1200));
        Batch batch = new Batch();
        forget();
        System.out.println("ready");
        for (int command; (command = System.in.read()) >= 0; System.out.println("done")) {
            if (command == 'f') System.gc();
            else collectYoung();
        }
        System.out.println(batch.orders.size());
    }
}
