-- A rolling window. Starts within a thousandth of the period share one entry, dated by the last
-- of them, so the log stays small and errs to the safe side. The newest entry lives in the
-- counter; older ones are in a list, and `logged` is their sum.
local window = {}

local function log_of(key, rule)
  return prefix .. 'log:' .. rule.id .. ':' .. key
end

local function slot_of(rule, time)
  return floor(time * 1000 / max(rule.period, 1000))
end

local function parse_entry(entry)
  local time, amount = string.match(entry, '^(%S+) (%S+)$')
  return tonumber(time), tonumber(amount)
end

local function format_entry(time, amount)
  return string.format('%.0f %.14g', time, amount)
end

-- Visits entries oldest first, until `visit` returns true.
local function walk_log(log, visit)
  local first, size = 0, 2
  repeat
    local entries = redis_call('LRANGE', log, first, first + size - 1)
    for _, entry in ipairs(entries) do
      if visit(parse_entry(entry)) then return end
    end
    local more = #entries == size
    first, size = first + size, size * 4
  until not more
end

-- How many logged entries have left the window, and their sum.
local function expired(key, rule)
  local count, sum = 0, 0
  walk_log(log_of(key, rule), function(time, amount)
    if time + rule.period + rule.margin > now then return true end
    count, sum = count + 1, sum + amount
  end)
  return count, sum
end

function window.used(key, rule, counter)
  if not counter.logged then return counter.amount end
  local _, sum = expired(key, rule)
  return max(0, counter.logged - sum) + counter.amount
end

-- When `wanted` more will fit. More than the limit takes further windows, each of them `slack` late.
function window.room_at(key, rule, counter, wanted, slack)
  local span = rule.period + rule.margin
  local windows = max(0, math.ceil(wanted / rule.count - EPSILON) - 1)
  local at = now
  if counter then
    local excess = (counter.logged or 0) + counter.amount + wanted - (windows + 1) * rule.count
    if excess > EPSILON then
      at = counter.ends
      if counter.logged then
        walk_log(log_of(key, rule), function(time, amount)
          excess = excess - amount
          if excess <= EPSILON then at = max(now, time + span) return true end
        end)
      end
    end
  end
  return at + windows * (span + slack)
end

local function log_newest(key, rule, counter)
  local log = log_of(key, rule)
  if counter.logged then
    local count, sum = expired(key, rule)
    if count > 0 then redis_call('LTRIM', log, count, -1) end
    counter.logged = counter.logged - sum
  else
    redis_call('DEL', log)
  end
  local alone = redis_call('RPUSH', log, format_entry(counter.time, counter.amount)) == 1
  counter.logged = (alone and 0 or counter.logged) + counter.amount
  redis_call('PEXPIRE', log, math.ceil(rule.period * 1.002 + rule.margin) + 2)
  counter.amount = 0
end

-- Returns the receipt that `refund` needs.
function window.charge(key, rule, counter, amount, warm_up)
  if counter.time and slot_of(rule, now) > slot_of(rule, counter.time) then
    log_newest(key, rule, counter)
  end
  counter.time = max(counter.time or now + floor(min(warm_up, rule.period / 10)), now)
  counter.amount = counter.amount + amount
  counter.ends = counter.time + rule.period + rule.margin
  return counter.time
end
