# Spends CPU in each way that a Perl stack can be put together. Prints what it measured, and
# on standard error what `caller` says.
# Arguments: the seconds for `split_time`, and the library made of perl_extension.c.
use strict;
use warnings;
no warnings 'recursion';
use utf8;
use threads;
use DynaLoader;
use List::Util ();
use POSIX ();
use Time::HiRes qw(clock_gettime CLOCK_THREAD_CPUTIME_ID);

sub cpu_time { clock_gettime(CLOCK_THREAD_CPUTIME_ID) }

sub spin {
    my $finish = cpu_time() + shift;
    while (cpu_time() < $finish) {
        my $i = 0; $i++ while $i < 3000; # line: spin
    }
}

sub major {
    spin(3 * shift); # line: major
}

sub minor { spin(shift) }

sub split_time {
    my ($seconds, $major, $minor) = (shift, 0, 0);
    while ($major + $minor < $seconds) {
        my ($piece, $start) = (0.001 + rand 0.002, cpu_time());
        major($piece); # line: split
        my $middle = cpu_time();
        minor($piece);
        $major += $middle - $start;
        $minor += cpu_time() - $middle;
    }
    return $major / ($major + $minor);
}

# Prints the stack of its caller, leaf first, and returns the seconds to spin for.
sub tell_caller {
    my ($level, @calls) = (0);
    my (undef, $file, $line) = caller;
    while (my @call = caller ++$level) {
        my ($name, $text, $is_require) = @call[3, 6, 7];
        next if $name eq '(eval)' && !defined $text; # a block
        push @calls, sprintf '["%s", "%s", %d]', $is_require ? '(require)' : $name, $file, $line;
        ($file, $line) = @call[1, 2];
    }
    push @calls, qq{["(main)", "$file", $line]} unless threads->tid;
    utf8::encode(my $json = '[' . join(', ', @calls) . "]\n");
    syswrite STDERR, "caller: $json";
    return 0.02;
}

for my $name (
    qw(in_first_thread in_second_thread in_child in_closure in_lexical in_eval in_string in_file),
    qw(in_begin in_sort in_sort_sub in_regex in_handler in_tie in_overload in_destroy),
    qw(in_first in_defer in_goto in_callback in_text in_text_begin 計算 größe)
) {
    eval "sub $name { spin(tell_caller()); 1 } 1" or die $@;
}

sub in_format { spin(0.02); 1 } # `caller` dies in a format
sub in_repeat { spin(rand 0.0004) } # A fixed time could fall in step with the sampler.
sub recurse { $_[0] ? recurse($_[0] - 1) : spin(tell_caller()) }
sub by_name { in_sort_sub() }
sub jumps { goto &in_goto }

package Shop::Cart {
    use overload '""' => \&as_text;
    sub as_text { main::in_overload() }
    sub TIESCALAR { bless [] }
    sub FETCH { main::in_tie() }
}
sub Shop::Order::DESTROY { in_destroy() }

format REPORT =
@<
in_format()
.

sub constructs {
    my $captured = 1;
    sub { in_closure($captured) }->();
    my sub lexical { in_lexical() }
    lexical();
    eval { in_eval() };
    eval "in_string()";
    local @INC = (sub { $_[1] eq 'Made.pm' ? \"BEGIN { ::in_begin() } ::in_file();" : () }, @INC);
    require Made;
    my @sorted = ((sort { in_sort() } 1, 2), (sort by_name 1, 2));
    "a" =~ /a(?{ in_regex() })/;
    open REPORT, '>', '/dev/null' or die $!;
    write REPORT;
    local $SIG{USR1} = sub { in_handler() };
    kill USR1 => $$;
    tie my $tied, 'Shop::Cart';
    my $text = $tied . bless [], 'Shop::Cart';
    { my $order = bless [], 'Shop::Order' }
    eval 'use feature "defer"; no warnings; { defer { in_defer() } }' if $] >= 5.036;
    jumps();
    List::Util::first { in_first() } 1;
    計算();
    größe();
}

# An eval in a callback makes the interpreter call its loop once more, until the callback returns.
sub outer_callback { eval { die }; xs_try(\&middle_callback) }
sub middle_callback { eval { xs_call(\&inner_callback) } }
sub inner_callback { eval "1"; in_callback(); xs_eval("BEGIN { in_text_begin() } in_text()") }

# Long before its use: for a moment after a dlopen, few stacks can wait for the library's table.
sub load_extension {
    my $library = DynaLoader::dl_load_file($ARGV[1]) or die DynaLoader::dl_error();
    DynaLoader::dl_install_xsub("main::$_", DynaLoader::dl_find_symbol($library, $_))
        for qw(xs_call xs_try xs_eval xs_repeat);
}

sub through_c {
    xs_call(\&outer_callback);
    my $finish = cpu_time() + 0.08;
    xs_repeat(\&in_repeat) while cpu_time() < $finish;
}

sub in_the_kernel {
    open my $zeros, '<', '/dev/zero' or die $!;
    my ($buffer, $finish) = ('', cpu_time() + 0.05);
    sysread $zeros, $buffer, 1 << 20 while cpu_time() < $finish;
}

# MadeN::made_N, in line N % 5 + 2 of <file N>, calls witness_(N % 5).
sub churn {
    eval "sub witness_$_ { spin(0.0005) }" for 0 .. 4;
    for my $number (1000 .. 1399) {
        my $gap = "\n" x ($number % 5);
        eval qq{package Made$number;\n#line 1 "<file $number>"\n}
            . "sub made_$number {\n$gap ::witness_@{[$number % 5]}() }";
        "Made$number"->can("made_$number")->();
        delete $::{"Made${number}::"};
    }
}

sub main {
    load_extension();
    my $share = split_time($ARGV[0]); # line: main
    churn();
    $_->join for map { threads->create($_) } \&in_first_thread, \&in_second_thread;
    constructs();
    through_c();
    in_the_kernel();
    recurse(150);
    fork or do { in_child() for 1 .. 5; POSIX::_exit(0) };
    wait;
    print qq({"major": $share}\n);
}

main();
