"""Software float16 conversions, which LLVM calls on an x86 without F16C."""

CONVERSIONS = """
define hidden float @__extendhfsf2(half %x) nounwind {
  %short = bitcast half %x to i16
  %bits = zext i16 %short to i32
  %magnitude = and i32 %bits, 32767
  %moved = shl i32 %magnitude, 13
  %normal = add i32 %moved, u0x38000000
  %special = or i32 %moved, u0x7F800000
  %count = sitofp i32 %magnitude to float
  %tiny = fmul float %count, 0x3E70000000000000 ; 2**-24
  %subnormal = bitcast float %tiny to i32
  %is_special = icmp uge i32 %magnitude, u0x7C00
  %is_subnormal = icmp ult i32 %magnitude, u0x400
  %large = select i1 %is_special, i32 %special, i32 %normal
  %unsigned = select i1 %is_subnormal, i32 %subnormal, i32 %large
  %low_sign = and i32 %bits, u0x8000
  %sign = shl i32 %low_sign, 16
  %word = or i32 %unsigned, %sign
  %result = bitcast i32 %word to float
  ret float %result
}

define hidden half @__truncsfhf2(float %x) nounwind {
  %word = bitcast float %x to i32
  %magnitude = and i32 %word, u0x7FFFFFFF
  ; Round to nearest, ties to even, and change the exponent's bias.
  %kept = lshr i32 %magnitude, 13
  %odd = and i32 %kept, 1
  %nudged = add i32 %magnitude, %odd
  %rebiased = sub i32 %nudged, u0x37FFF001
  %rounded = lshr i32 %rebiased, 13
  %overflows = icmp ugt i32 %rounded, u0x7C00
  %normal = select i1 %overflows, i32 u0x7C00, i32 %rounded
  ; The last bit of 0.5 is worth the least subnormal, so adding it does the rounding.
  %absolute = bitcast i32 %magnitude to float
  %anchored = fadd float %absolute, 0.5
  %anchored_bits = bitcast float %anchored to i32
  %subnormal = sub i32 %anchored_bits, u0x3F000000
  %is_subnormal = icmp ult i32 %magnitude, u0x38800000
  %is_nan = icmp ugt i32 %magnitude, u0x7F800000
  %number = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %unsigned = select i1 %is_nan, i32 u0x7E00, i32 %number
  %high = lshr i32 %word, 16
  %sign = and i32 %high, u0x8000
  %bits = or i32 %unsigned, %sign
  %short = trunc i32 %bits to i16
  %result = bitcast i16 %short to half
  ret half %result
}
"""
