let[@inline never] rec count_up n total =
  if n = 0 then total else count_up (n - 1) (total + n)

let[@inline never] ( +! ) a b = count_up a b + 1

let () = List.iter (fun n -> print_int (n +! 2)) [ 1; 2 ]
