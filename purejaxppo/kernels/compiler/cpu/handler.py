"""The handler: the function that XLA calls. It shares a kernel's work among XLA's own threads.

Each member's tiles are cut into parts, and a task is one part of one member. In Python, the handler
would read like this:

    def handler(arguments, results):
        members, parts, threads = arguments[0]
        job = Job(arguments, results, tasks=members * parts)
        for _ in range(threads - 1):
            thread_pool.schedule(take_tasks, job)
        take_tasks(job)  # It calls the kernel for the next task, until no task is left.
        while job.finished_tasks < job.tasks:
            sched_yield()

The calling thread takes tasks too, and never waits for a helper thread that hasn't begun. So a busy
machine can't stall it. Each task has its own sums, so no result depends on which thread did what.

The handler is written in LLVM IR, so that users need no C compiler.

XLA runs JAX's compiled programs. A *kernel* is machine code that we write, which takes a *tile* of
a few environments or samples at a time. *IR* is the text that the compiler LLVM turns into machine
code.
"""

import re
from functools import cache
from pathlib import Path

import jax

from purejaxppo.kernels.compiler.program import DeclinedError

# The IR below reads the structs of XLA's c_api.h by their offsets in bytes. These are the versions
# of that header in which those offsets hold.
_KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 6))

# A job is what the threads of one call share. The IR's first line lists its fields.
# `@field` reads the pointer at an offset in a struct. An XLA_FFI_Buffer has its data at 24, and its
# shape at 40.
_JOB_AND_BUFFERS = """
; arguments, results, tasks, parts, next task, finished tasks, next thread, threads that hold it
%Job = type { ptr, ptr, i64, i64, i64, i64, i64, i64 }
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()

define internal ptr @field(ptr %struct, i64 %offset) alwaysinline {
  %place = getelementptr i8, ptr %struct, i64 %offset
  %pointer = load ptr, ptr %place
  ret ptr %pointer
}

; Row `index` of a buffer whose rows have `size` bytes, or its only row.
define internal ptr @data(ptr %buffers, i64 %position, i64 %index, i64 %size) noinline {
  %offset = mul i64 %position, 8
  %buffer = call ptr @field(ptr %buffers, i64 %offset)
  %start = call ptr @field(ptr %buffer, i64 24)
  %shape = call ptr @field(ptr %buffer, i64 40)
  %rows = load i64, ptr %shape
  %is_shared = icmp eq i64 %rows, 1
  %row = select i1 %is_shared, i64 0, i64 %index
  %distance = mul i64 %row, %size
  %data = getelementptr i8, ptr %start, i64 %distance
  ret ptr %data
}
"""

# A thread claims the next task with an atomic counter, and calls the kernel `@tiles` on that task's
# range of tiles. The first result of the call is scratch memory, with one row for each thread.
_TAKE_TASKS = """
define internal void @take_tasks(ptr %job) {
  %arguments = call ptr @field(ptr %job, i64 0)
  %results = call ptr @field(ptr %job, i64 8)
  %tasks_at = getelementptr %Job, ptr %job, i32 0, i32 2
  %parts_at = getelementptr %Job, ptr %job, i32 0, i32 3
  %next_task = getelementptr %Job, ptr %job, i32 0, i32 4
  %finished = getelementptr %Job, ptr %job, i32 0, i32 5
  %next_thread = getelementptr %Job, ptr %job, i32 0, i32 6
  %tasks = load i64, ptr %tasks_at
  %parts = load i64, ptr %parts_at
  %thread = atomicrmw add ptr %next_thread, i64 1 seq_cst
  br label %claim
claim:
  %task = atomicrmw add ptr %next_task, i64 1 seq_cst
  %exists = icmp ult i64 %task, %tasks
  br i1 %exists, label %work, label %done
work:
  %member = udiv i64 %task, %parts
  %part = urem i64 %task, %parts
  %start = mul i64 %part, TILES
  %stop = add i64 %start, TILES
  %first = udiv i64 %start, %parts
  %end = udiv i64 %stop, %parts
  %scratch = call ptr @data(ptr %results, i64 0, i64 %thread, i64 SCRATCH_BYTES)
  call void @tiles(ptr %arguments, ptr %results, i64 %member, i64 %task, ptr %scratch,
                   i64 %first, i64 %end)
  atomicrmw add ptr %finished, i64 1 seq_cst
  br label %claim
done:
  ret void
}
"""

# A helper thread may start after the call has returned. It then finds no task, and so touches none
# of XLA's buffers. But it does read the job, so that is on the heap, and the last thread frees it.
# An XLA_FFI_CallFrame has the API at 16 and the context at 24. The API has the function that
# schedules a task at 136, and the one that destroys an error at 64.
_HELPER_THREADS = """
define internal void @leave(ptr %job) {
  %holders = getelementptr %Job, ptr %job, i32 0, i32 7
  %before = atomicrmw sub ptr %holders, i64 1 seq_cst
  %is_last = icmp eq i64 %before, 1
  br i1 %is_last, label %last, label %done
last:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

define internal void @help(ptr %job) {
  call void @take_tasks(ptr %job)
  call void @leave(ptr %job)
  ret void
}

; XLA_FFI_ThreadPool_Schedule. Where XLA has no threads, it gives an error, which is dropped.
define internal void @call_helper(ptr %frame, ptr %job) {
  %request = alloca { i64, ptr, ptr, ptr, ptr }
  %api = call ptr @field(ptr %frame, i64 16)
  %context = call ptr @field(ptr %frame, i64 24)
  %schedule = call ptr @field(ptr %api, i64 136)
  %with_context = insertvalue { i64, ptr, ptr, ptr, ptr }
                  { i64 40, ptr null, ptr null, ptr @help, ptr null }, ptr %context, 2
  %with_job = insertvalue { i64, ptr, ptr, ptr, ptr } %with_context, ptr %job, 4
  store { i64, ptr, ptr, ptr, ptr } %with_job, ptr %request
  %error = call ptr %schedule(ptr %request)
  %has_failed = icmp ne ptr %error, null
  br i1 %has_failed, label %failed, label %done
failed:
  %destroy = call ptr @field(ptr %api, i64 64)
  %with_error = insertvalue { i64, ptr, ptr } { i64 24, ptr null, ptr null }, ptr %error, 2
  store { i64, ptr, ptr } %with_error, ptr %request
  call void %destroy(ptr %request)
  call void @leave(ptr %job)
  br label %done
done:
  ret void
}
"""

# XLA calls a handler with an extension, at 8 in the frame, to ask which version it was written for.
# Any other call runs the kernel, whose arguments are at 72 in the frame and its results at 112.
_HANDLER = """
define ptr @handler(ptr %frame) {
  %extension = call ptr @field(ptr %frame, i64 8)
  %asks_version = icmp ne ptr %extension, null
  br i1 %asks_version, label %version, label %run
version:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %numbers = getelementptr i8, ptr %metadata, i64 24
  store <2 x i32> <i32 MAJOR, i32 MINOR>, ptr %numbers, align 4
  ret ptr null
run:
  %arguments = call ptr @field(ptr %frame, i64 72)
  %results = call ptr @field(ptr %frame, i64 112)
  %counts_at = call ptr @data(ptr %arguments, i64 0, i64 0, i64 0)
  %narrow = load <3 x i32>, ptr %counts_at, align 4
  %counts = zext <3 x i32> %narrow to <3 x i64>
  %members = extractelement <3 x i64> %counts, i32 0
  %parts = extractelement <3 x i64> %counts, i32 1
  %threads = extractelement <3 x i64> %counts, i32 2
  %tasks = mul i64 %members, %parts
  %job.0 = insertvalue %Job zeroinitializer, ptr %arguments, 0
  %job.1 = insertvalue %Job %job.0, ptr %results, 1
  %job.2 = insertvalue %Job %job.1, i64 %tasks, 2
  %job.3 = insertvalue %Job %job.2, i64 %parts, 3
  %job.4 = insertvalue %Job %job.3, i64 %threads, 7
  %job = call ptr @malloc(i64 64)
  store %Job %job.4, ptr %job
  %finished = getelementptr %Job, ptr %job, i32 0, i32 5
  br label %count
count:
  %called = phi i64 [ 1, %run ], [ %one_more, %call ]
  %needs_more = icmp ult i64 %called, %threads
  br i1 %needs_more, label %call, label %work
call:
  call void @call_helper(ptr %frame, ptr %job)
  %one_more = add i64 %called, 1
  br label %count
work:
  call void @take_tasks(ptr %job)
  br label %check
check:
  %so_far = load atomic i64, ptr %finished seq_cst, align 8
  %is_done = icmp eq i64 %so_far, %tasks
  br i1 %is_done, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %check
done:
  call void @leave(ptr %job)
  ret ptr null
}

; Without these, LLVM would split 512-bit vectors in two, and a large frame could skip a guard page.
attributes #0 = { "min-legal-vector-width"="512" "probe-stack"="inline-asm" }
"""


@cache
def interface_version() -> tuple[int, int]:
    """The version of XLA's foreign function interface. An unknown one raises `DeclinedError`."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    numbers = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)
    major, minor = (int(number) for number in numbers)
    if (major, minor) not in _KNOWN_VERSIONS:
        raise DeclinedError(f"version {major}.{minor} of XLA's interface is unknown")
    return major, minor


def with_handler(kernel: str, tiles: int, scratch_bytes: int) -> str:
    """Complete a kernel's IR to a module, whose only public function is `@handler`.

    Args:
        kernel: The IR of the function `@tiles`.
        tiles: How many tiles each member has.
        scratch_bytes: How much scratch memory each thread needs.
    """
    major, minor = interface_version()
    placeholders = {"TILES": tiles, "SCRATCH_BYTES": scratch_bytes, "MAJOR": major, "MINOR": minor}
    handler = _JOB_AND_BUFFERS + _TAKE_TASKS + _HELPER_THREADS + _HANDLER
    for placeholder, number in placeholders.items():
        handler = handler.replace(placeholder, str(number))
    return kernel + handler
