%% A busy service with churn and a full cache. Its argument says where it keeps one order in 20:
%% mailbox, heap, table, binaries or nowhere. For each line of input it prints the time and the
%% bytes that it has leaked.
-module(busy).
-export([main/1]).

main([Where]) ->
    ets:new(cache, [named_table, public]),
    ets:new(audit, [named_table, public]),
    [ets:insert(cache, {N, order(N), blob()}) || N <- lists:seq(0, 1999)],
    Leaked = counters:new(1, []),
    register(archive, spawn(fun() -> archive([]) end)),
    spawn(fun() -> serve(list_to_atom(Where), Leaked, now_ms(), 1) end),
    io:format("ready~n"),
    report(Leaked).

serve(Where, Leaked, Began, N) ->
    Order = order(N),
    spawn(fun() -> ets:insert(cache, {N rem 2000, Order, blob()}) end),
    N rem 20 =:= 0 andalso counters:add(Leaked, 1, keep(Where, N, Order)),
    N rem 50 =:= 0 andalso timer:sleep(max(Began + N div 4 - now_ms(), 0)),
    serve(Where, Leaked, Began, N + 1).

keep(mailbox, _, Order) -> archive ! {unexpected, Order}, bytes(Order);
keep(heap, _, Order) -> archive ! {keep, Order}, bytes(Order);
keep(table, N, Order) -> ets:insert(audit, {N, Order}), bytes(Order);
keep(binaries, _, _) -> archive ! {keep, Blob = blob()}, byte_size(Blob);
keep(nowhere, _, Order) -> archive ! {drop, Order}, 0.

archive(Kept) ->
    receive
        {keep, Term} -> archive([Term | Kept]);
        {drop, _} -> archive(Kept)
    end.

report(Leaked) ->
    case io:get_line("") of
        eof -> halt();
        _ -> io:format("~f ~b~n", [now_ms() / 1000, counters:get(Leaked, 1)]), report(Leaked)
    end.

order(N) -> {order, N, lists:seq(1, 120)}.
blob() -> binary:copy(<<"s">>, 4000).
bytes(Term) -> 8 * erts_debug:flat_size(Term).
now_ms() -> erlang:monotonic_time(millisecond).
