mod shapes {
    pub struct Square<T>(pub T);

    impl<T: Copy + Into<f64>> std::fmt::Display for Square<T> {
        #[inline(never)]
        fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(out, "{}", area(self.0.into()))
        }
    }

    #[inline(never)]
    pub fn area(side: f64) -> f64 {
        side * side
    }
}

fn main() {
    println!("{}", shapes::Square(std::env::args().count() as u32));
}
