#pragma once

#include <ucontext.h>

#include <cstddef>
#include <span>

namespace onefold::cuda::emulation {

// A place where execution is suspended. Every shuffle switches once a lane, and swapcontext makes a system
// call each time, so x86-64 has a switch of its own.
class Fiber {
 public:
#ifdef __x86_64__
  // `entry` never returns. The stack ends on a multiple of 16.
  void prepare(std::span<std::byte> stack, void (*entry)()) {
    next_ = reinterpret_cast<void*>(entry);
    stack_ = stack.data() + stack.size() - sizeof(void*);  // as after a call
    frame_ = nullptr;
    *static_cast<void**>(stack_) = nullptr;
  }

  // Suspends the caller here. The compiler saves whatever is live, as every register is named as lost.
  [[gnu::always_inline]] void switch_to(Fiber& other) {
    Fiber* from = this;
    Fiber* to = &other;
    asm volatile(  // NOLINT(hicpp-no-assembler)
        "lea 1f(%%rip), %%rax\n"
        "mov %%rax, (%0)\n mov %%rsp, 8(%0)\n mov %%rbp, 16(%0)\n"
        "mov 8(%1), %%rsp\n mov 16(%1), %%rbp\n jmp *(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1",
          "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13",
          "xmm14", "xmm15",
#ifdef __AVX512F__
          "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26",
          "xmm27", "xmm28", "xmm29", "xmm30", "xmm31", "k1", "k2", "k3", "k4", "k5", "k6", "k7",
#endif
          "memory", "cc");
  }

 private:
  void* next_ = nullptr;
  void* stack_ = nullptr;
  void* frame_ = nullptr;
#else
  void prepare(std::span<std::byte> stack, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
    makecontext(&context_, entry, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_{};
#endif
};

}  // namespace onefold::cuda::emulation
