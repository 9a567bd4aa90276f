(* Builds trees for ever, sums them through effects, and prints the same checksum for each. *)
type tree = Leaf | Node of tree * string * tree
type _ Effect.t += Label : string -> unit Effect.t

let rec grow depth value =
  if depth < 0 then Leaf
  else Node (grow (depth - 1) (2 * value), string_of_int value, grow (depth - 1) ((2 * value) + 1))

let rec visit = function
  | Leaf -> ()
  | Node (left, label, right) -> visit left; Effect.perform (Label label); visit right

let checksum tree =
  let sum = ref 0 in
  let effc (type a) (performed : a Effect.t) =
    match performed with
    | Label label ->
        Some (fun (rest : (a, unit) Effect.Deep.continuation) ->
            sum := ((31 * !sum) + int_of_string label) land 0xffffffff;
            Effect.Deep.continue rest ())
    | _ -> None
  in
  Effect.Deep.try_with visit tree { effc };
  !sum

let () = while true do Printf.printf "%d\n%!" (checksum (grow 12 1)) done
