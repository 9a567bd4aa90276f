package shop;

import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/**
 * A busy service with churn and a full cache. With the argument `leak` it keeps one order in 300.
 * For each byte of input it prints how many it has kept.
 */
public class Service {
    static final int CACHED = 40_000;

    static final class Order {
        final byte[] lines = new byte[400];
        final String customer;

        Order(long number) {
            customer = "customer " + (1_000_000_000 + number);
        }
    }

    static final List<Order> AUDITED = Collections.synchronizedList(new ArrayList<>());
    static final Map<Long, Order> CACHE = Collections.synchronizedMap(new LinkedHashMap<>() {
        protected boolean removeEldestEntry(Map.Entry<Long, Order> eldest) {
            return size() > CACHED;
        }
    });
    static volatile Object response;

    static void serve(long first, boolean leaks) {
        for (long number = first; number < first + 300; number++) {
            Order order = new Order(number);
            response = List.of(order, new byte[600], order.customer.toUpperCase());
            if (number % 10 == 0) CACHE.put(number, order);
            if (leaks && number == first + 1) AUDITED.add(order);
        }
    }

    public static void main(String[] arguments) throws Exception {
        boolean leaks = List.of(arguments).contains("leak");
        for (long number = 1; number <= CACHED; number++) CACHE.put(-number, new Order(number));
        ExecutorService workers = Executors.newFixedThreadPool(2);
        long[] next = {0};
        Executors.newScheduledThreadPool(1).scheduleAtFixedRate(() -> {
            long first = next[0] += 300;
            workers.execute(() -> serve(first, leaks));
        }, 0, Long.getLong("period", 4000), java.util.concurrent.TimeUnit.MICROSECONDS);
        do System.out.println(AUDITED.size());
        while (System.in.read() >= 0);
        System.exit(0);
    }
}
