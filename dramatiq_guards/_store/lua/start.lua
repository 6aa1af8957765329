-- Taking every claim of a message at once.
local function start()
  local result, receipts = {verdict = 'start', now = now}, {}
  for _, claim in ipairs(request.claims) do kinds[claim.kind].take(claim, receipts, result) end
  result.receipts = receipts
  return result
end

local function past_deadline()
  return request.deadline and now >= request.deadline
end

local function nobody_waits_on(key)
  return not crowded or (redis_call('HEXISTS', prefix .. 'counts', key) == 0 and not has_line(key))
end

-- The common case ends here, before the code for lines is even set up.
local known = request.ticket or request.started
  or (crowded and redis_call('HEXISTS', prefix .. 'waiters', request.id) == 1)
if not (known or past_deadline()) then
  local place, free = {ticket = NEVER, share = 1}, true
  for _, claim in ipairs(request.claims) do
    free = free and nobody_waits_on(claim.key) and ready_at(claim, place) <= now
  end
  if free then return answer_once(start) end
end
