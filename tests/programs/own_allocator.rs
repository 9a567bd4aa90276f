use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;

extern "C" {
    fn memalign(alignment: usize, size: usize) -> *mut u8;
    fn free(block: *mut u8);
}

struct Own;

unsafe impl GlobalAlloc for Own {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        black_box(memalign(layout.align(), layout.size()))
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        free(block)
    }
}

#[global_allocator]
static ALLOCATOR: Own = Own;

#[inline(never)]
fn remember(n: u64) {
    std::mem::forget(black_box(vec![n | 1; 125]));
}

fn main() {
    (0..black_box(100)).for_each(remember);
}
