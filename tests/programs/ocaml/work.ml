(* One function that allocates heavily and one that only counts, each timed by the thread's clock. *)

external thread_seconds : unit -> float = "thread_seconds"
external call_back_from_c : (unit -> unit) -> unit = "call_back_from_c"

let[@inline never] allocate kept =
  for i = 0 to 20_000 do
    kept.(i land 1023) <- [ i; i + 1; i + 2; i + 3; i + 4; i + 5 ]
  done

let[@inline never] count () =
  let total = ref 0 in
  for i = 0 to 2_000_000 do
    total := !total + Sys.opaque_identity i
  done;
  ignore (Sys.opaque_identity !total)

(* [around] runs each step. Prints the seconds spent allocating and counting. *)
let[@inline never] alternate around =
  let kept = Array.make 1024 [] and spent = [| 0.; 0. |] in
  let timed index step =
    around (fun () ->
        let start = thread_seconds () in
        step ();
        spent.(index) <- spent.(index) +. thread_seconds () -. start)
  in
  while spent.(0) +. spent.(1) < float_of_string Sys.argv.(2) do
    timed 0 (fun () -> allocate kept);
    timed 1 count
  done;
  print_string (Printf.sprintf "%f %f\n" spent.(0) spent.(1))

(* Last, the seconds of the whole process. *)
let finish () = Printf.printf "%f\n" (Sys.time ())

let run = function
  | "callback" -> alternate call_back_from_c
  | _ -> alternate (fun step -> step ())
