%% Spends 75% of its CPU time under heavy/0 and 25% under light/0.
-module(split).
-export([main/1]).

work(0, X) -> X;
work(Rounds, X) -> work(Rounds - 1, (X + Rounds) band 65535).

heavy() -> work(1500000, 1) + 1.

light() -> work(500000, 1) + 1.

repeat(Until) ->
    heavy(),
    light(),
    case statistics(runtime) of
        {Spent, _} when Spent < Until -> repeat(Until);
        _ -> ok
    end.

main([Seconds]) ->
    {Start, _} = statistics(runtime),
    repeat(Start + 1000 * list_to_integer(Seconds)),
    halt().
