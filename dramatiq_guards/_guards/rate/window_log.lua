-- The older entries of a rolling window, oldest first, in a list. An entry is a time and an amount.
local request = require('request')
local states = require('states')

local window_log = {}

local function parse_entry(entry)
  local time, amount = string.match(entry, '^(%S+) (%S+)$')
  return tonumber(time or 0) or 0, tonumber(amount or 0) or 0
end

local function format_entry(time, amount)
  return string.format('%.0f %.14g', time, amount)
end

-- Visits entries oldest first, until `visit` returns true. A damaged log has none, so that what
-- it held counts until the whole window has passed.
function window_log.walk(key, rule, visit)
  local log, first, size = states.log_of(key, rule.id), 0, 2
  repeat
    local entries = redis.pcall('LRANGE', log, first, first + size - 1)
    for _, entry in ipairs(entries) do
      if visit(parse_entry(entry)) then return end
    end
    local more = #entries == size
    first, size = first + size, size * 4
  until not more
end

-- How many entries have left the window, and their sum.
function window_log.expired(key, rule)
  local count, sum = 0, 0
  window_log.walk(key, rule, function(time, amount)
    if time + rule.period + rule.margin > request.now then return true end
    count, sum = count + 1, sum + amount
  end)
  return count, sum
end

-- Moves the counter's newest entry to the log.
function window_log.append(key, rule, counter)
  local log = states.log_of(key, rule.id)
  if counter.logged then
    local count, sum = window_log.expired(key, rule)
    if count > 0 then redis.call('LTRIM', log, count, '-1') end
    counter.logged = counter.logged - sum
    if count == 0 and redis.call('TYPE', log).ok ~= 'list' then
      -- The log is lost. What it held is dated by the newest entry, which is the safe side.
      counter.amount, counter.logged = counter.amount + counter.logged, nil
    end
  end
  if not counter.logged then redis.call('DEL', log) end
  local alone = redis.call('RPUSH', log, format_entry(counter.time, counter.amount)) == 1
  -- Format 1 gave the log an expiry.
  redis.call('PERSIST', log)
  counter.logged, counter.amount = (alone and 0 or counter.logged) + counter.amount, 0
end

-- Takes up to `amount` off the entry that a start went into, which may still be the counter's own.
function window_log.refund(key, rule, counter, amount, receipt)
  local log, slot_of = states.log_of(key, rule.id), require('window').slot_of
  local slot = slot_of(rule, receipt)
  if slot == slot_of(rule, counter.time) then counter.amount = math.max(0, counter.amount - amount) end
  if slot == slot_of(rule, counter.time) or not counter.logged then return end
  for index = -1, -(tonumber(redis.pcall('LLEN', log)) or 0), -1 do
    local time, logged = parse_entry(redis.call('LINDEX', log, index))
    if slot_of(rule, time) == slot then
      local refunded = math.min(amount, logged)
      redis.call('LSET', log, index, format_entry(time, logged - refunded))
      counter.logged = counter.logged - refunded
    end
    if slot_of(rule, time) <= slot then return end
  end
end

return window_log
