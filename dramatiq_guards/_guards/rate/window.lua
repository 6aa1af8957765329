-- A rolling window. Starts within a thousandth of the period share one entry, dated by the last
-- of them, so the log stays small and errs to the safe side. The newest entry is the counter's
-- `time` and `amount`. Older ones are in the log (see window_log.lua), and the counter's `logged` is their sum.
local request = require('request')

local now = request.now
local EPSILON = 1e-9
local window = {}

function window.slot_of(rule, time)
  return math.floor(time * 1000 / math.max(rule.period, 1000))
end

function window.used(key, rule, counter)
  if not counter.logged then return counter.amount end
  local _, sum = require('window_log').expired(key, rule)
  return math.max(0, counter.logged - sum) + counter.amount
end

-- When `wanted` more will fit. More than the limit takes further windows.
function window.room_at(key, rule, counter, wanted)
  local span = rule.period + rule.margin
  local windows = math.max(0, math.ceil(wanted / rule.count - EPSILON) - 1)
  local at = now
  if counter then
    local excess = (counter.logged or 0) + counter.amount + wanted - (windows + 1) * rule.count
    if excess > EPSILON then
      -- The counter was given its end under the last start's period, which an override may have changed.
      at = math.max(now, math.min(counter.ends, counter.time + span))
      if counter.logged then
        require('window_log').walk(key, rule, function(time, amount)
          excess = excess - amount
          if excess > EPSILON then return false end
          at = math.max(now, time + span)
          return true
        end)
      end
    end
  end
  return at + windows * span
end

function window.charge(key, rule, counter, amount, warm_up)
  if counter.time and window.slot_of(rule, now) > window.slot_of(rule, counter.time) then
    require('window_log').append(key, rule, counter)
  end
  counter.time = math.max(counter.time or now + math.floor(math.min(warm_up, rule.period / 10)), now)
  counter.amount = counter.amount + amount
  counter.ends = counter.time + rule.period + rule.margin
  return counter.time
end

function window.refund(...)
  require('window_log').refund(...)
end

return window
