%% Fills processes, mailboxes and ETS tables, prints the VM's own figures and waits for input.
-module(owners).
-behaviour(gen_server).
-export([main/0, init/1, handle_call/3, handle_cast/2, idle/1]).

main() ->
    Hoarder = start(hoarder, fun() -> [{order, N, "secret"} || N <- lists:seq(1, 30000)] end, []),
    Blobs = start(blobs, fun() -> [blob(20000) || _ <- lists:seq(1, 2000)] end, []),
    Slow = start(slow, fun() -> [] end, [{message_queue_data, off_heap}]),
    [Slow ! {job, N, lists:seq(1, 20)} || N <- lists:seq(1, 10000)],
    Swamped = start(swamped, fun() -> [] end, [{message_queue_data, off_heap}]),
    [Swamped ! {job, N} || N <- lists:seq(1, 100000)],
    Mailed = start(mailed, fun() -> [] end, [{message_queue_data, off_heap}]),
    [Mailed ! {job, blob(3000)} || _ <- lists:seq(1, 1000)],
    Servers = [element(2, {ok, _} = gen_server:start(?MODULE, 500, [])) || _ <- lists:seq(1, 300)],
    Plain = [spawn(?MODULE, idle, [[]]) || _ <- lists:seq(1, 1000)],
    Tables = [
        table(sessions, [], fun(N) -> {N, "secret"} end),
        table(sorted, [ordered_set], fun(N) -> {N, blob(200)} end),
        table(files, [], fun(N) -> {N, blob(500)} end),
        table(spread, [public, {write_concurrency, true}, {decentralized_counters, true}],
              fun(N) -> {N, N} end),
        table(adaptive, [ordered_set, public, {write_concurrency, true}], fun(N) -> {N, N} end)
    ],
    [garbage_collect(Pid) || Pid <- processes(), not lists:member(Pid, [Slow, Swamped, Mailed])],
    Figures =
        [{"process hoarder", memory([Hoarder])},
         {"process blobs: heap", memory([Blobs])},
         {"process slow", memory([Slow])},
         {"process swamped", memory([Swamped])},
         {"processes of owners:init/1", memory(Servers)},
         {"processes of owners:idle/1", memory(Plain)}]
        ++ [{"ETS table " ++ atom_to_list(ets:info(T, name)), 8 * ets:info(T, memory)} || T <- Tables]
        ++ [{atom_to_list(Kind), erlang:memory(Kind)} || Kind <- [processes_used, ets, binary]],
    Pairs = [io_lib:format("~p: ~b", [Name, Size]) || {Name, Size} <- Figures],
    io:format("{~s}~n", [lists:join(", ", Pairs)]),
    io:get_line(""),
    halt().

start(Name, Make, Options) ->
    Parent = self(),
    Pid = spawn_opt(fun() -> State = Make(), Parent ! ready, idle(State) end, Options),
    receive ready -> register(Name, Pid) end,
    Pid.

idle(State) ->
    receive stop -> State end.

blob(Size) -> binary:copy(<<"s">>, Size).

table(Name, Options, Make) ->
    Table = ets:new(Name, Options),
    [ets:insert(Table, Make(N)) || N <- lists:seq(1, 20000)],
    Table.

memory(Pids) -> lists:sum([element(2, process_info(Pid, memory)) || Pid <- Pids]).

init(Count) -> {ok, lists:seq(1, Count)}.
handle_call(_, _, State) -> {reply, ok, State}.
handle_cast(_, State) -> {noreply, State}.
