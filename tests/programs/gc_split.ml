(* One function allocates and one computes. Prints the runtime's own counters as JSON. *)
let kept = Array.make 512 []

let[@inline never] allocate round =
  for i = 0 to 399 do
    let list = ref [] in
    for j = 0 to 499 do list := (i, j) :: !list done;
    kept.((round + i) land 511) <- !list
  done;
  ignore (Sys.opaque_identity (Array.make 100_000 round))

let[@inline never] compute seed =
  let x = ref seed in
  for _ = 1 to 3_000_000 do x := (!x * 31 + 7) land 0xffffff done;
  !x

let () =
  for round = 1 to int_of_string Sys.argv.(1) do
    allocate round;
    ignore (Sys.opaque_identity (compute round))
  done;
  if Array.length Sys.argv > 2 then Gc.compact ();
  let stat = Gc.quick_stat () in
  Printf.printf "{\"counts\": [%d, %d, %d], \"bytes\": %.0f, \"heap\": %d}\n" stat.minor_collections
    stat.major_collections stat.compactions (Gc.allocated_bytes ()) (8 * stat.heap_words)
