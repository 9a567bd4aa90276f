# Makes each kind of call once to warm up, waits for a line, and makes them again before getppid.
# Each line's comment names the code that it belongs to, and then the code that it may call.
# Argument: the library made of perl_extension.c, if this Perl can load one.
sub leaf {
    my $one = 1;                                            # main::leaf
    return $one;                                            # main::leaf
}
sub shorter { 1 }                                           # main::shorter
sub recurse { $_[0] and recurse($_[0] - 1) }                # main::recurse main::recurse
sub relays { shorter(); 1 }                                 # main::relays main::shorter
sub jumps { goto &leaf }                                    # main::jumps
sub fails { my @some = (1); die "no\n" }                    # main::fails
sub passes_on { for my $one (1) { fails() } }               # main::passes_on main::fails
sub by_number { $a - $b }                                   # main::by_number
sub Order::DESTROY { 1 }                                    # Order::DESTROY
sub owns { my $order = bless [], 'Order'; 1 }               # main::owns Order::DESTROY
sub catches { eval { fails() }; 1 }                         # main::catches main::fails
sub Tied::TIESCALAR { bless [], 'Tied' }
sub Tied::FETCH { 1 }                                       # Tied::FETCH
tie my $tied, 'Tied';

sub round {
    leaf();                                                 # main::round main::leaf
    for my $one (1) { shorter() }                           # main::round main::shorter
    recurse(2);                                             # main::round main::recurse
    jumps();                                                # main::round main::jumps main::leaf
    eval { passes_on() };                                   # main::round main::passes_on
    owns();                                                 # main::round main::owns Order::DESTROY
    my $value = $tied;                                      # main::round Tied::FETCH
    sub {                                                   # main::round main::__ANON__
        $value;                                             # main::__ANON__
    }->();                                                  # main::round main::__ANON__
    my @sorted = sort by_number 2, 1;                       # main::round main::by_number
    @sorted = sort { shorter() } 2, 1;                      # main::round|(sort) (sort) main::shorter
    eval "#line 1 text\nleaf()";                            # main::round (eval)
    $ARGV[0] and xs_call(\&catches);                        # main::round main::catches
    $ARGV[0] and xs_try(\&fails);                           # main::round main::fails
    $ARGV[0] and xs_twice(\&relays);                        # main::round main::relays
    1;                                                      # main::round
}

if ($ARGV[0]) {
    require DynaLoader;
    my $library = DynaLoader::dl_load_file($ARGV[0]);
    DynaLoader::dl_install_xsub("main::$_", DynaLoader::dl_find_symbol($library, $_))
        for qw(xs_call xs_try xs_twice);
}
round();
getppid;
syswrite STDOUT, "ready\n"; sysread STDIN, my $line, 1;     # (main)
round();                                                    # (main) main::round
eval { fails() };                                           # (main) main::fails
getppid;                                                    # (main)
