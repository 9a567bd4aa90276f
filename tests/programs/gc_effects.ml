(* Collections under effect handlers, finalisers that raise, and at the end several domains. *)
open Effect
open Effect.Deep

type _ Effect.t += Yield : int -> unit Effect.t

let produce () =
  for i = 1 to 3000 do perform (Yield (List.length (List.init 1000 (fun j -> (i, j))))) done

let consume () =
  let sum = ref 0 in
  (try produce () with effect Yield n, k -> sum := !sum + n; continue k ());
  !sum

let () =
  let caught = ref 0 in
  for i = 1 to 5 do
    try
      Gc.finalise (fun _ -> raise Exit) (Sys.opaque_identity (ref i));
      Gc.full_major ()
    with Exit -> incr caught
  done;
  let alone = consume () in
  let domains = List.init 2 (fun _ -> Domain.spawn consume) in
  let together = List.fold_left (fun sum domain -> sum + Domain.join domain) 0 domains in
  let stat = Gc.quick_stat () in
  Printf.printf "{\"counts\": [%d, %d, %d], \"bytes\": %.0f, \"result\": [%d, %d, %d]}\n"
    stat.minor_collections stat.major_collections stat.compactions (8. *. stat.minor_words) !caught
    alone together
