type _ Effect.t += Yield : unit Effect.t

let[@inline never] handled body =
  let effc (type a) (performed : a Effect.t) =
    match performed with
    | Yield -> Some (fun (k : (a, _) Effect.Deep.continuation) -> Effect.Deep.continue k ())
    | _ -> None
  in
  Effect.Deep.try_with body () { effc };
  ignore (Sys.opaque_identity 0)

(* The work runs two fibers deep, in one that has been suspended and resumed. *)
let in_fibers step =
  handled (fun () ->
      handled (fun () ->
          Effect.perform Yield;
          step ()))

let () =
  match Sys.argv.(1) with
  | "effects" -> Work.alternate in_fibers
  | "domains" ->
      let other = Domain.spawn (fun () -> Work.run "plain") in
      Work.run "plain";
      Domain.join other
  | other -> Work.run other

let () = Work.finish ()
