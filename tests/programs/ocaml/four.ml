let () =
  Work.run Sys.argv.(1);
  Work.finish ()
