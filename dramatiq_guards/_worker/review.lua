-- Gives waiters the needs that the running code has worked out, and picks the next ones for it to work out.
--
-- The sorted set `reviews:<address>` says when each lane, and each waiter that no lane stands for, was last reviewed.
-- A lane's review looks only at its first waiter. If that one has changed, those behind it are due at once.
-- See Review in review.py.
local claims = require('claims')
local groups = require('groups')
local placing = require('placing')
local records = require('records')
local request = require('request')
local timers = require('timers')
local waiters = require('waiters')

local input, now, prefix = request.input, request.now, request.line_prefix
local REVIEWS = prefix .. 'reviews:' .. input.address
local MOST_BYTES, FOLLOWERS = 500000, 10

local function is_in_line(waiter)
  return waiter and waiter.state ~= 'taken' and waiter.state ~= 'asleep'
end

-- Adds the names of the next waiters of its lane and its orders to a set.
local function add_followers(names, waiter, needs)
  local lane, after = prefix .. 'lane:' .. needs.lane, string.format('(%.0f', waiter.ticket)
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', lane, after, '+inf', 'LIMIT', 0, FOLLOWERS)) do
    names[name] = true
  end
  for _, key in ipairs(needs.orders) do
    for _, name in ipairs(require('orders').after(waiter, needs, key, FOLLOWERS)) do
      -- One that sleeps is not reviewed. If those behind it moved to another key, they would pass it.
      if needs.ordered and records.waiters.get(name).state == 'asleep' then break end
      names[name] = true
    end
  end
end

local function revise_all()
  local followers, revised = {}, {}
  for _, revision in ipairs(input.revisions or {}) do
    local waiter = waiters.find(revision)
    if is_in_line(waiter) then
      local needs = records.needs_of(waiter)
      -- A new cost, or a calendar's next reset, is this waiter's own affair.
      if not revision.needs or input.needs[revision.needs].limits ~= needs.limits then
        add_followers(followers, waiter, needs)
      end
      waiters.withdraw(waiter)
      waiters.give_needs(waiter, revision.needs or waiter.needs, not revision.needs)
      if revision.needs then waiter.deadline = revision.deadline end
      waiters.line_up(waiter)
      revised[waiter.name] = true
    elseif revision.lane and records.lanes.get(revision.lane) then
      -- It has left since it was picked, as is usual in a line that moves.
      followers[groups.first_in(records.lanes.get(revision.lane)).name] = true
    end
  end
  for name in pairs(followers) do
    if not revised[name] then redis.call('ZADD', REVIEWS, now - input.age, timers.WAITER .. name) end
  end
end

local function waiter_of(subject)
  local name = string.sub(subject, 2)
  if string.sub(subject, 1, 1) == groups.LANE then
    redis.call('ZADD', REVIEWS, now, subject)
    return groups.first_in(records.lanes.get(name))
  end
  local waiter = records.waiters.get(name)
  local is_here = is_in_line(waiter) and records.needs_of(waiter).address == input.address
  if is_here and (waiter.state == 'alone' or waiter.state == 'booked') then
    redis.call('ZADD', REVIEWS, now, subject)
  else
    redis.call('ZREM', REVIEWS, subject)
  end
  return is_here and waiter
end

revise_all()
local subjects = redis.call('ZRANGEBYSCORE', REVIEWS, '-inf', now - input.age, 'LIMIT', 0, input.most)
-- A review that is dated later than now was made before the store's clock stepped back.
local has_stepped_back = not subjects[1]
if has_stepped_back then subjects = redis.call('ZRANGEBYSCORE', REVIEWS, now + 1000, '+inf', 'LIMIT', 0, input.most) end

local picked, answer, bytes, looked_at = {}, {''}, 0, 0
while subjects[looked_at + 1] and bytes < MOST_BYTES do
  looked_at = looked_at + 1
  local waiter = waiter_of(subjects[looked_at])
  if waiter then
    local needs = records.needs_of(waiter)
    -- Its timer may be too late after a step back. And a pause wakes only the front of its own key's line.
    local must_be_placed = has_stepped_back
    for _, key in ipairs(waiter.yielded and {} or needs.yields) do
      must_be_placed = must_be_placed or claims.paused_until(key) > now
    end
    if must_be_placed then placing.place(waiter) end
    picked[#picked + 1] = {id = waiter.id, origin = waiter.origin, needs = waiter.needs, lane = needs.lane}
    picked[#picked].has_deadline = waiter.deadline ~= nil
    answer[#answer + 1] = redis.call('HGET', records.BODIES, waiter.name)
    bytes = bytes + #answer[#answer]
  end
end
local has_more = looked_at < #subjects or #subjects == input.most
answer[1] = request.answer({waiters = request.list(picked), looked_at = looked_at, has_more = has_more})
return answer
