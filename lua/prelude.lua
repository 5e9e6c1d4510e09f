-- What the algorithms provide, and the arithmetic that they share.

-- Each algorithm's file sets one of these to its operations, the twins of those in Rust.
--
-- A "value" is a counter as it is stored. "at" is the instant to judge at: the later of now and the
-- last write, so that time going backwards grants nothing. A "state" is the numbers that only the
-- algorithm understands, as they stand at that instant.
--
--   read(value, quota, key, new_generation)
--     gives value, generation, written, locked_until, at, the whole units used, state...
--     A value that is missing or damaged reads as a new counter of the new generation.
--   take(quota, units, generation, locked_until, at, state...)
--   give_back(value, quota, units, at, ticket)
--   lock(value, quota, locked_until)
--     Each gives the new value, and the instant from which nothing is used, or 0.
local token_bucket, fixed_window, sliding_window, sliding_log, calendar

-- Every comparison is false for NaN, which junk can decode to.
local function has_sound_times(written, locked_until)
  return written >= 0 and written <= EXACT and written % 1 == 0
    and (locked_until == 0 or (locked_until > 0 and locked_until <= 1.5 * EXACT and locked_until % 1 == 0))
end

-- The quotient and remainder of a * b / divisor, by long multiplication where a * b is not exact.
-- A quotient past 2^53 is approximate, which does no harm: it exceeds all that it is compared with.
local function multiply_divide(a, b, divisor)
  local product = a * b
  if product < EXACT then
    local remainder = product % divisor
    return (product - remainder) / divisor, remainder
  end
  local bits, addend = math.min(a, b), math.max(a, b)
  local addend_quotient, addend_remainder = math.floor(addend / divisor), addend % divisor
  local quotient, remainder = 0, 0
  while bits > 0 do
    local lowest_bit = bits % 2
    if lowest_bit == 1 then
      quotient, remainder = quotient + addend_quotient, remainder + addend_remainder
      if remainder >= divisor then quotient, remainder = quotient + 1, remainder - divisor end
    end
    bits = (bits - lowest_bit) / 2
    addend_quotient, addend_remainder = addend_quotient * 2, addend_remainder * 2
    if addend_remainder >= divisor then
      addend_quotient, addend_remainder = addend_quotient + 1, addend_remainder - divisor
    end
  end
  return quotient, remainder
end

-- Some Redis versions would pass a round number to a command in exponent form. '%d' is the quicker
-- format, but a C long may have only 32 bits.
local function digits(number)
  return (number < 2 ^ 31 and '%d' or '%.0f'):format(number)
end
