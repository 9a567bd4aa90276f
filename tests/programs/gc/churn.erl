%% Allocates in known functions, and writes down what the VM's own trace and counters say.
-module(churn).
-export([observed/1, counted/1, tprof/1, mix/1]).

allocate(0, Last) -> Last;
allocate(N, _) -> allocate(N - 1, {N, [N, N], N}).

compute(0, Sum) -> Sum;
compute(N, Sum) -> compute(N - 1, (Sum * 31 + N) band 16#ffff).

rounds(0, _) -> ok;
rounds(N, Work) -> Work(), rounds(N - 1, Work).

tuples(0, Last) -> Last;
tuples(N, _) -> tuples(N - 1, {N, N, N, N, N, N, N}).

conses(0, List) -> List;
conses(N, List) -> conses(N - 1, [N | List]).

records(0, Last) -> Last;
records(N, _) -> records(N - 1, {point, {N, N}, [N]}).

mix(0) -> ok;
mix(N) ->
    tuples(300 + erlang:phash2(N, 600), none),
    conses(200 + erlang:phash2(-N, 400), []),
    records(100 + erlang:phash2(7 * N, 300), none),
    mix(N - 1).

binaries(0) -> ok;
binaries(N) -> binary:copy(<<N>>, 100000), binaries(N - 1).

listen() -> receive stop -> ok; _ -> listen() end.

work(split, Rounds) ->
    process_flag(min_heap_size, 4000),
    rounds(Rounds, fun() -> allocate(2000, none), compute(20000, 1) end);
work(mix, Rounds) ->
    process_flag(min_heap_size, 4000),
    mix(Rounds);
%% Long collections, which the VM leaves to its dirty schedulers.
work(grow, Cells) ->
    List = conses(Cells, []),
    rounds(8, fun erlang:garbage_collect/0),
    length(List);
work(reserve, Words) ->
    process_flag(min_heap_size, Words),
    erlang:garbage_collect();
work(binaries, Count) ->
    binaries(Count);
%% Each message is 1000 words.
work(send, Count) ->
    {Listener, Monitor} = spawn_monitor(fun listen/0),
    register(listener, Listener),
    Message = conses(500, []),
    rounds(Count, fun() -> Listener ! Message, erlang:yield() end),
    Listener ! stop,
    wait(Monitor);
%% Each process allocates 100 words, and is never collected.
work(spawn, Count) ->
    rounds(Count, fun() -> wait(element(2, spawn_monitor(fun() -> conses(50, []) end))) end).

wait(Monitor) -> receive {'DOWN', Monitor, _, _, normal} -> ok end.

%% Each kind of work has a process of its own, which is registered under that name.
run([]) -> [];
run([Kind, Amount | Rest]) ->
    Name = list_to_atom(Kind),
    Work = fun() -> register(Name, self()), work(Name, list_to_integer(Amount)) end,
    {Pid, Monitor} = spawn_monitor(Work),
    wait(Monitor),
    [pid_to_list(Pid) | run(Rest)].

%% A minor collection that leaves its work to a major one is traced too, and changes nothing.
collections(Seen, Started) ->
    receive
        {trace_ts, Pid, Tag, Info, Time} when Tag == gc_minor_start; Tag == gc_major_start ->
            collections(Seen, Started#{Pid => {Time, survivors(Info)}});
        {trace_ts, Pid, Tag, Info, Time} ->
            #{Pid := {Began, Before}} = Started,
            {_, Young} = lists:keyfind(heap_block_size, 1, Info),
            {_, Old} = lists:keyfind(old_heap_block_size, 1, Info),
            Generation = case Tag of gc_minor_end -> 0; gc_major_end -> 1 end,
            Row = [Began, pid_to_list(Pid), Generation, Time - Began, 8 * (Young + Old)],
            Idle = lists:member({wordsize, 0}, Info) andalso survivors(Info) == Before,
            collections([Row || Generation == 1 orelse not Idle] ++ Seen, Started)
    after 0 -> lists:sort(Seen)
    end.

survivors(Info) -> [lists:keyfind(Key, 1, Info) || Key <- [recent_size, old_heap_size]].

await_file(Name) ->
    case prim_file:read_file_info(Name) of
        {ok, _} -> ok;
        _ -> receive after 10 -> await_file(Name) end
    end.

%% Begins when the file `go` exists. This process never collects, and wakes no other that might.
observed(Arguments) ->
    process_flag(message_queue_data, off_heap),
    process_flag(min_heap_size, 1 bsl 24),
    process_flag(min_bin_vheap_size, 1 bsl 24),
    io_lib:format("~w ~s~n", lists:sort([1, "loads the modules"])),
    erlang:garbage_collect(),
    {AtStart, _, _} = erlang:statistics(garbage_collection),
    erlang:display(ready),
    await_file("go"),
    erlang:trace(all, true, [garbage_collection, monotonic_timestamp]),
    {Before, Reclaimed, _} = erlang:statistics(garbage_collection),
    Pids = run(Arguments),
    Delivered = erlang:trace_delivered(all),
    receive {trace_delivered, _, Delivered} -> ok end,
    {After, _, _} = erlang:statistics(garbage_collection),
    Rows = [io_lib:format("~w ~s ~w ~w ~w~n", Row) || Row <- collections([], #{})],
    {AtEnd, Total, _} = erlang:statistics(garbage_collection),
    Outside = Before - AtStart + AtEnd - After,
    Counters = io_lib:format("~w ~w ~w~n", [Outside, After - Before, Total - Reclaimed]),
    prim_file:write_file("own", [Counters, [[Pid, " "] || Pid <- Pids], "\n", Rows]),
    erlang:halt(0, [{flush, false}]).

%% The VM's count from its start. It is read last of all, by a process that never collects.
counted(Arguments) ->
    process_flag(min_heap_size, 1 bsl 20),
    erlang:garbage_collect(),
    run(Arguments),
    {ok, Output} = prim_file:open("/dev/stdout", [append]),
    {Count, _, _} = erlang:statistics(garbage_collection),
    prim_file:write(Output, ["{\"counts\": [", integer_to_list(Count), "]}\n"]),
    erlang:halt(0, [{flush, false}]).

tprof([Rounds]) ->
    Options = #{type => call_memory, report => return, pattern => {churn, '_', '_'}},
    {_, {call_memory, Rows}} = tprof:profile(churn, mix, [list_to_integer(Rounds)], Options),
    [io:format("~w:~w/~w ~w~n", [M, F, A, Words]) || {M, F, A, [{_, _, Words}]} <- Rows],
    halt().
