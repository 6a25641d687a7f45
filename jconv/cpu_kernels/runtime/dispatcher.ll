; The XLA FFI handler that runs the tasks of a generated kernel on XLA's thread pool.
;
; The struct layouts and function indices are those of xla/ffi/api/c_api.h, version 0.4. Later minor
; versions only append to them.
;
; Workers claim task indices from an atomic counter, and the calling thread is a worker. A worker
; waits only for tasks with lower indices, which running threads have claimed, so progress never
; depends on the pool. The job is reference-counted because a worker may start after the call returns.

%Version = type {i64, ptr, i32, i32}                  ; size, extension, major, minor
%Api = type {i64, ptr, %Version, ptr, [13 x ptr]}     ; size, extension, version, internal, functions
%List = type {i64, ptr, i64, ptr, ptr}                ; size, extension, count, types, buffers
%Frame = type {i64, ptr, ptr, ptr, i32, %List, %List} ; size, extension, api, context, stage, operands, results
%Extension = type {i64, i32, ptr, ptr}                ; size, type, next, metadata
%Metadata = type {i64, %Version, i32}                 ; size, version, traits
%Buffer = type {i64, ptr, i32, ptr}                   ; size, extension, dtype, data
%Arguments = type {i64, ptr, ptr, ptr, ptr}           ; size, extension, and up to three arguments
%ErrorArguments = type {i64, ptr, ptr, i32}           ; size, extension, message, code

%Stage = type {ptr, i64, i64}                         ; function, first task, end task
; task count, most threads, scratch bytes, bytes of each buffer that should get huge pages, stages
%Kernel = type {i64, i64, i64, [48 x i64], [0 x %Stage]}
%Job = type {i64, i64, i64, ptr, [48 x ptr]}          ; next task, completed tasks, references, kernel, buffers

; XLA's major and minor version, which the registration of a handler stores.
@api_version = global [2 x i32] [i32 -1, i32 -1]
@out_of_memory = private constant [60 x i8] c"jconv could not allocate the scratch memory of a CPU kernel\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)

define internal void @wait_until_completed(ptr %job, i64 %count) {
  %counter = getelementptr %Job, ptr %job, i32 0, i32 1
  br label %poll
poll:
  %completed = load atomic i64, ptr %counter acquire, align 8
  %is_ready = icmp sge i64 %completed, %count
  br i1 %is_ready, label %exit, label %yield
yield:
  call i32 @sched_yield()
  br label %poll
exit:
  ret void
}

define internal ptr @allocate_scratch(ptr %kernel) {
  %size.field = getelementptr %Kernel, ptr %kernel, i32 0, i32 2
  %size = load i64, ptr %size.field
  %allocation = call ptr @malloc(i64 %size)
  ret ptr %allocation
}

; Runs tasks until none is left to claim.
define internal void @run_tasks(ptr %job, ptr %allocation) {
  %counter = getelementptr %Job, ptr %job, i32 0, i32 1
  %kernel.field = getelementptr %Job, ptr %job, i32 0, i32 3
  %buffers = getelementptr %Job, ptr %job, i32 0, i32 4
  %kernel = load ptr, ptr %kernel.field
  %task_count = load i64, ptr %kernel
  %unaligned = getelementptr i8, ptr %allocation, i64 63
  %scratch = call ptr @llvm.ptrmask.p0.i64(ptr %unaligned, i64 -64)
  br label %claim
claim:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %is_valid = icmp slt i64 %task, %task_count
  br i1 %is_valid, label %search, label %exit
search:
  %index = phi i64 [0, %claim], [%next_index, %search]
  %next_index = add i64 %index, 1
  %stage.field = getelementptr %Kernel, ptr %kernel, i32 0, i32 4, i64 %index
  %stage = load %Stage, ptr %stage.field
  %end_task = extractvalue %Stage %stage, 2
  %is_in_stage = icmp slt i64 %task, %end_task
  br i1 %is_in_stage, label %run, label %search
run:
  %function = extractvalue %Stage %stage, 0
  %first_task = extractvalue %Stage %stage, 1
  %stage_task = sub i64 %task, %first_task
  call void @wait_until_completed(ptr %job, i64 %first_task)
  call void %function(ptr %buffers, i64 %stage_task, ptr %scratch)
  atomicrmw add ptr %counter, i64 1 release
  br label %claim
exit:
  ret void
}

define internal void @release_job(ptr %job) {
  %references = getelementptr %Job, ptr %job, i32 0, i32 2
  %previous = atomicrmw sub ptr %references, i64 1 acq_rel
  %is_last = icmp eq i64 %previous, 1
  %garbage = select i1 %is_last, ptr %job, ptr null
  call void @free(ptr %garbage)
  ret void
}

; A pool thread that cannot allocate its scratch memory leaves the tasks to the other threads.
define internal void @run_worker(ptr %job) {
  %kernel.field = getelementptr %Job, ptr %job, i32 0, i32 3
  %kernel = load ptr, ptr %kernel.field
  %allocation = call ptr @allocate_scratch(ptr %kernel)
  %has_failed = icmp eq ptr %allocation, null
  br i1 %has_failed, label %exit, label %run
run:
  call void @run_tasks(ptr %job, ptr %allocation)
  call void @free(ptr %allocation)
  br label %exit
exit:
  call void @release_job(ptr %job)
  ret void
}

define internal ptr @get_api_function(ptr %api, i64 %index) {
  %function.field = getelementptr %Api, ptr %api, i32 0, i32 4, i64 %index
  %function = load ptr, ptr %function.field
  ret ptr %function
}

; Calls api->functions[index]({size, null, context, first, second}); returns whether it succeeded.
define internal i1 @call_api(ptr %api, i64 %index, i64 %size, ptr %context, ptr %first, ptr %second) {
  %arguments = alloca %Arguments
  %with_size = insertvalue %Arguments zeroinitializer, i64 %size, 0
  %with_context = insertvalue %Arguments %with_size, ptr %context, 2
  %with_first = insertvalue %Arguments %with_context, ptr %first, 3
  %with_second = insertvalue %Arguments %with_first, ptr %second, 4
  store %Arguments %with_second, ptr %arguments
  %function = call ptr @get_api_function(ptr %api, i64 %index)
  %error = call ptr %function(ptr %arguments)
  %has_succeeded = icmp eq ptr %error, null
  br i1 %has_succeeded, label %exit, label %destroy
destroy:  ; XLA_FFI_Error_Destroy
  %with_error = insertvalue %Arguments {i64 24, ptr null, ptr null, ptr null, ptr null}, ptr %error, 2
  store %Arguments %with_error, ptr %arguments
  %destroy_error = call ptr @get_api_function(ptr %api, i64 2)
  call void %destroy_error(ptr %arguments)
  br label %exit
exit:
  ret i1 %has_succeeded
}

; Copies the data pointers of a non-empty list to output; returns the end of the copy.
define internal ptr @copy_pointers(%List %list, ptr %output) {
entry:
  %count = extractvalue %List %list, 2
  %buffers = extractvalue %List %list, 4
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next_index, %loop]
  %buffer.field = getelementptr ptr, ptr %buffers, i64 %index
  %buffer = load ptr, ptr %buffer.field
  %data.field = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.field
  %slot = getelementptr ptr, ptr %output, i64 %index
  store ptr %data, ptr %slot
  %next_index = add i64 %index, 1
  %has_more = icmp slt i64 %next_index, %count
  br i1 %has_more, label %loop, label %exit
exit:
  %end = getelementptr ptr, ptr %output, i64 %count
  ret ptr %end
}

; A result is often newly mapped memory. Huge pages make its page faults 512 times fewer.
; The request is only a hint, and changes no data, so it may extend to the buffer's neighbours.
define internal void @request_huge_pages(ptr %kernel, ptr %buffers) {
entry:
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next_index, %continue]
  %size.field = getelementptr %Kernel, ptr %kernel, i32 0, i32 3, i64 %index
  %size = load i64, ptr %size.field
  %is_requested = icmp ne i64 %size, 0
  br i1 %is_requested, label %advise, label %continue
advise:  ; MADV_HUGEPAGE, for the 2 MiB pages that the buffer overlaps. A failure is harmless.
  %slot = getelementptr ptr, ptr %buffers, i64 %index
  %start = load i64, ptr %slot
  %end = add i64 %start, %size
  %rounded_end = add i64 %end, 2097151
  %first_page = and i64 %start, -2097152
  %end_page = and i64 %rounded_end, -2097152
  %length = sub i64 %end_page, %first_page
  %address = inttoptr i64 %first_page to ptr
  call i32 @madvise(ptr %address, i64 %length, i32 14)
  br label %continue
continue:
  %next_index = add i64 %index, 1
  %has_more = icmp slt i64 %next_index, 48
  br i1 %has_more, label %loop, label %exit
exit:
  ret void
}

; Answers the query that XLA makes at registration, and records XLA's own version.
define internal void @exchange_versions(ptr %api, ptr %metadata) {
  %xla_version.field = getelementptr %Api, ptr %api, i32 0, i32 2, i32 2
  %xla_version = load [2 x i32], ptr %xla_version.field
  store [2 x i32] %xla_version, ptr @api_version
  %version.field = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store %Version {i64 24, ptr null, i32 0, i32 4}, ptr %version.field
  %traits.field = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits.field
  ret void
}

; Returns null, or an XLA_FFI_Error.
define ptr @dispatch_call(ptr %frame.pointer, ptr %kernel) {
  %thread_count.field = alloca i64
  %error_arguments = alloca %ErrorArguments
  %frame = load %Frame, ptr %frame.pointer
  %api = extractvalue %Frame %frame, 2
  %extension.pointer = extractvalue %Frame %frame, 1
  %has_extension = icmp ne ptr %extension.pointer, null
  br i1 %has_extension, label %inspect, label %allocate
inspect:
  %extension = load %Extension, ptr %extension.pointer
  %type = extractvalue %Extension %extension, 1
  %is_query = icmp eq i32 %type, 1  ; XLA_FFI_Extension_Metadata
  br i1 %is_query, label %describe, label %allocate
describe:
  %metadata = extractvalue %Extension %extension, 3
  call void @exchange_versions(ptr %api, ptr %metadata)
  ret ptr null
allocate:
  %job = call ptr @malloc(i64 416)  ; sizeof(Job)
  %allocation = call ptr @allocate_scratch(ptr %kernel)
  %lacks_job = icmp eq ptr %job, null
  %lacks_scratch = icmp eq ptr %allocation, null
  %has_failed = or i1 %lacks_job, %lacks_scratch
  br i1 %has_failed, label %fail, label %execute
fail:  ; XLA_FFI_Error_Create, with the code RESOURCE_EXHAUSTED
  call void @free(ptr %job)
  call void @free(ptr %allocation)
  store %ErrorArguments {i64 28, ptr null, ptr @out_of_memory, i32 8}, ptr %error_arguments
  %create_error = call ptr @get_api_function(ptr %api, i64 0)
  %error = call ptr %create_error(ptr %error_arguments)
  ret ptr %error
execute:
  %context = extractvalue %Frame %frame, 3
  %operands = extractvalue %Frame %frame, 5
  %results = extractvalue %Frame %frame, 6
  %header = load {i64, i64}, ptr %kernel
  %task_count = extractvalue {i64, i64} %header, 0
  %most_threads = extractvalue {i64, i64} %header, 1
  store i64 1, ptr %thread_count.field  ; Retained if XLA_FFI_ThreadPool_NumThreads fails.
  call i1 @call_api(ptr %api, i64 12, i64 32, ptr %context, ptr %thread_count.field, ptr null)
  %thread_count = load i64, ptr %thread_count.field
  %available_count = call i64 @llvm.smax.i64(i64 %thread_count, i64 1)
  %worker_count = call i64 @llvm.smin.i64(i64 %available_count, i64 %most_threads)
  %with_references = insertvalue {i64, i64, i64, ptr} zeroinitializer, i64 %worker_count, 2
  %with_kernel = insertvalue {i64, i64, i64, ptr} %with_references, ptr %kernel, 3
  store {i64, i64, i64, ptr} %with_kernel, ptr %job
  %buffers = getelementptr %Job, ptr %job, i32 0, i32 4
  %result_buffers = call ptr @copy_pointers(%List %operands, ptr %buffers)
  call ptr @copy_pointers(%List %results, ptr %result_buffers)
  call void @request_huge_pages(ptr %kernel, ptr %buffers)
  br label %loop
loop:
  %worker = phi i64 [1, %execute], [%next_worker, %schedule], [%next_worker, %cancel]
  %next_worker = add i64 %worker, 1
  %has_more = icmp slt i64 %worker, %worker_count
  br i1 %has_more, label %schedule, label %participate
schedule:  ; XLA_FFI_ThreadPool_Schedule
  %is_scheduled = call i1 @call_api(ptr %api, i64 11, i64 40, ptr %context, ptr @run_worker, ptr %job)
  br i1 %is_scheduled, label %loop, label %cancel
cancel:
  call void @release_job(ptr %job)
  br label %loop
participate:
  call void @run_tasks(ptr %job, ptr %allocation)
  call void @free(ptr %allocation)
  call void @wait_until_completed(ptr %job, i64 %task_count)
  call void @release_job(ptr %job)
  ret ptr null
}
