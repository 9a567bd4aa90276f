package shop;

import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.locks.LockSupport;

/** Has virtual threads whose frames hold objects. It runs on Java 21 and compiles on 17. */
public class Parked {
    static final class Request {
        final byte[] body = new byte[2000];
    }

    static final List<Thread> WAITING = new ArrayList<>();
    static volatile boolean done;

    static void serve() {
        Request request = new Request();
        while (!done) LockSupport.park();
        System.out.println(request.body.length);
    }

    static void start(int count) throws Exception {
        Method start = Thread.class.getMethod("startVirtualThread", Runnable.class);
        for (int i = 0; i < count; i++) WAITING.add((Thread) start.invoke(null, (Runnable) Parked::serve));
        for (Thread thread : WAITING) {
            while (thread.getState() != Thread.State.WAITING) Thread.sleep(1);
        }
    }

    public static void main(String[] arguments) throws Exception {
        start(500);
        System.gc();
        start(500);
        System.out.println("ready");
        System.in.read();
    }
}
