BEGIN { $^H |= 0x800000 } # `use utf8`, for a Perl without its library

sub tell_stack {
    my ($level, $is_first_thread, @calls) = (0, $$ == syscall 186);
    my (undef, $file, $line) = caller;
    while (my @call = caller ++$level) {
        my $name = $call[3];
        next if $name eq '(eval)' && !defined $call[6]; # a block
        $name .= "[$file:$line]" if $name =~ /__ANON__/;
        push @calls, qq{["$name", "$file", $line]};
        push @calls, '["Perl_call_sv"]' if $name =~ /DESTROY/;
        ($file, $line) = @call[1, 2];
    }
    push @calls, qq{["(main)", "$file", $line]} if $is_first_thread;
    my $json = sprintf qq({"tid": %d, "calls": [%s]}\n), syscall(186), join ', ', @calls;
    utf8::encode($json);
    syswrite STDOUT, $json;
    return "\1";
}

sub await_input {
    select my $input = tell_stack(), undef, undef, undef;
}

sub Shop::Cart::größe { await_input() }
sub Shop::Cart::DESTROY { $_[0]->größe }

sub 計算 {
    my $cart = bless [], 'Shop::Cart';
    undef $cart;
}

sub compare {
    for my $closure (sub { 計算() }) {
        eval { $closure->() };
    }
}

sub recurse {
    my @sorted = $_[0] ? recurse($_[0] - 1) : sort compare 1, 2;
}

sub in_thread {
    eval "#line 7 text\nawait_input()";
}

my $threads = eval { require threads } ? 2 : 1;
syswrite STDOUT, sprintf qq({"threads": $threads, "runtime": "Perl %vd"}\n), $^V;
threads->create(\&in_thread) if $threads > 1;
recurse(5);
