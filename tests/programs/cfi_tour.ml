(* Passes once through OCaml's ways of calling, returning, raising and switching stacks. *)
external begin_tour : unit -> unit = "begin_tour"
external call_back : (int -> int) -> int -> int = "call_back"
external many : int -> int -> int -> int -> int -> int -> int -> int -> int = "unused" "many"

type _ Effect.t += Ask : int Effect.t

let[@inline never] rec depth n = if n = 0 then 0 else 1 + depth (n - 1)
let[@inline never] leaf x = x + 1
let[@inline never] tail x = leaf (x * 2)
let[@inline never] fail x = if x > 0 then raise_notrace Exit else x

let with_handler body =
  let effc (type a) (request : a Effect.t) =
    match request with
    | Ask -> Some (fun (k : (a, _) Effect.Deep.continuation) -> Effect.Deep.continue k 1)
    | _ -> None
  in
  Effect.Deep.try_with body () { effc }

let () =
  Gc.set { (Gc.get ()) with minor_heap_size = 4096 };
  for i = 1 to 1800 do
    ignore (Sys.opaque_identity (ref i))
  done;
  begin_tour ();
  let sum = List.fold_left ( + ) 0 (List.map tail [ 1; 2; 3 ]) in
  let sum = sum + try fail sum with Exit -> 1 in
  let sum = sum + call_back tail 1 + many 1 2 3 4 5 6 7 8 in
  let sum = sum + with_handler (fun () -> Effect.perform Ask + depth 100) in
  let sum = sum + call_back (fun x -> with_handler (fun () -> x + Effect.perform Ask)) 2 in
  for i = 1 to 400 do
    ignore (Sys.opaque_identity (ref i))
  done;
  print_int sum
