let () = Work.run Sys.argv.(1)
