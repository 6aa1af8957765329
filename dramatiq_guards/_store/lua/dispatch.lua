-- The dispatcher's side: serve the timers that are due, and nothing else.
local operations = {}

local UNREADABLE_RETRY = 5 * 60000

local function serve_key(key)
  if string.sub(key, 1, 5) == 'lock:' then return serve_lock(key) end
  local first = entry_at('line:' .. key, 0)
  if first then advance(lanes.get(first)) end
end

local function serve(timer)
  local kind, name = string.match(timer, '^(%a+):(.*)$')
  if kind == 'key' then
    serve_key(name)
  elseif kind == 'lane' then
    if lanes.get(name) then advance(lanes.get(name)) end
  elseif waiters.get(name) then
    on_waiter_timer(waiters.get(name))
  end
end

local function put_to_sleep(id, actor, message, key, duration)
  local waiter = new_waiter(id, actor)
  waiter.message, waiter.timed = message, true
  move(waiter, 'asleep', key)
  set_timer('waiter:' .. waiter.id, now + duration)
end

local function take_receipts()
  for _, receipt in ipairs(request.receipts or {}) do
    local waiter = still_called(receipt)
    if waiter and receipt.outcome == 'unreadable' then
      -- It leaves its line but stays in the store: a later deploy may be able to read it.
      local actor = waiter.actor or lanes.get(waiter.lane).actor
      forget(waiter)
      put_to_sleep(waiter.id, actor, waiter.message, 'unreadable:messages', UNREADABLE_RETRY)
    elseif waiter and (waiter.timed or receipt.outcome == 'released') then
      forget(waiter)
    elseif waiter then
      waiters.put(waiter).message = nil
    end
  end
end

function operations.dispatch()
  take_receipts()
  budget = request.budget
  local timer, at = entry_at('due', 0)
  while timer and at <= now and budget > 0 and bytes_read < MOST_BYTES do
    clear_timer(timer)
    serve(timer)
    budget = budget - 0.5
    timer, at = entry_at('due', 0)
  end
  local review_at = crowded and redis_call('HGET', prefix .. 'review', 'at')
  return answer_with_calls({next_timer = at and at - now, review = review_at and tonumber(review_at) <= now})
end

function operations.sleep()
  local previous = waiters.get(request.id)
  if previous then forget(previous) end
  put_to_sleep(request.id, request.actor, ARGV[2], request.key, request.duration)
  return answer_with_calls({due_in = request.duration})
end

-- A message that was expected, but went no further than the worker's door.
function operations.leave()
  local waiter = waiters.get(request.id)
  if waiter and (waiter.state == 'called' or not waiter.message) then forget(waiter) end
  return answer_with_calls({due_in = soonest_timer and soonest_timer - now})
end

function operations.request_review()
  if redis_call('EXISTS', lanes.key) == 1 then
    redis_call('HSET', prefix .. 'review', 'at', now + request.duration, 'cursor', '0')
    redis_call('PEXPIRE', prefix .. 'review', 600000)
  end
  return answer_with_calls({})
end

-- After a deploy, each lane that was filled under other options sends one message to try the new ones.
function operations.review()
  local cursor = redis_call('HGET', prefix .. 'review', 'cursor')
  if not cursor then return answer_with_calls({}) end
  local page = redis_call('HSCAN', lanes.key, cursor, 'COUNT', 50)
  for index = 1, #page[2], 2 do
    local lane = lanes.get(page[2][index])
    if lane.stamp ~= request.stamps[lane.actor] then
      lanes.put(lane).scouting = true
      wake('lane:' .. lane.id, now)
    end
  end
  if tostring(page[1]) == '0' then
    redis_call('DEL', prefix .. 'review')
  else
    redis_call('HSET', prefix .. 'review', 'cursor', page[1])
  end
  return answer_with_calls({})
end

return operations[request.operation]()
